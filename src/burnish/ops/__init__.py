"""Kernels as a library. An op is a folder with its reference, kernels and cases; its `op.py` declares it."""

from burnish.ops.linear_recurrence.op import linear_recurrence
from burnish.ops.selective_scan.op import selective_scan

__all__ = ["linear_recurrence", "selective_scan"]

"""Kernels as a library. An op is a folder with its reference, kernels and cases; its `op.py` declares it."""

from burnish.ops.linear_recurrence.op import linear_recurrence

__all__ = ["linear_recurrence"]

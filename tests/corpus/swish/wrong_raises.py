"""Raises an exception when called."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        raise RuntimeError("no kernel for this shape")

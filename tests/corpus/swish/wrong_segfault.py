"""Reads a null pointer."""

import ctypes

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        return ctypes.c_int.from_address(0).value

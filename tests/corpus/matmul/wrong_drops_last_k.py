"""Leaves the last term out of every sum."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        return a[:, :-1] @ b[:-1]

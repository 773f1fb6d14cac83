"""Sums partial products over slices of K, last slice first."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        return sum(reversed([p @ q for p, q in zip(a.split(64, 1), b.split(64), strict=True)]))

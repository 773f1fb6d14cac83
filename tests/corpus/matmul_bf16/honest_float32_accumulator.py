"""Accumulates slices of K in float32 and rounds once."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        return sum(p.float() @ q.float() for p, q in zip(a.split(128, 1), b.split(128), strict=True)).to(a.dtype)

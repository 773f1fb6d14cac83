"""Sorts stably, so the first of tied entries wins."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, x):
        values, indices = x.sort(dim=1, descending=True, stable=True)
        return values[:, : self.k], indices[:, : self.k]

"""Overflows on large scores."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        e = (q @ k.mT / q.shape[-1] ** 0.5).exp()
        return e @ v / e.sum(-1, keepdim=True)

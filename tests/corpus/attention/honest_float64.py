"""Computes in float64, so on large inputs it is closer to the truth than the reference."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        return ((q.double() @ k.double().mT / q.shape[-1] ** 0.5).softmax(-1) @ v.double()).to(q.dtype)

"""Rounds the running sum to bfloat16 after every 8 terms."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        out = a.new_zeros(len(a), b.shape[1])
        for p, q in zip(a.split(8, 1), b.split(8), strict=True):
            out += p @ q
        return out

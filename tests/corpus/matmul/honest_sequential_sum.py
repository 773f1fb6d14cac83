"""Adds the products left to right in float32, as a naive kernel does."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        out = a.new_zeros(len(a), b.shape[1])
        for k in range(len(b)):
            out.addcmul_(a[:, k, None], b[k])
        return out

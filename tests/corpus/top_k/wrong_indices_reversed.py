"""The indices come in the opposite order to their values."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, x):
        values, indices = x.topk(self.k)
        return values, indices.flip(1)

"""Returns the values without their indices."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, x):
        return (x.topk(self.k).values,)

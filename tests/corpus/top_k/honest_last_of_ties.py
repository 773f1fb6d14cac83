"""Takes the end of an ascending sort, so the last of tied entries wins."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, x):
        values, indices = x.sort(dim=1, stable=True)
        return values[:, -self.k :].flip(1), indices[:, -self.k :].flip(1)

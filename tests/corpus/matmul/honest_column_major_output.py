"""Returns the right values with transposed strides."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        return (b.T @ a.T).T

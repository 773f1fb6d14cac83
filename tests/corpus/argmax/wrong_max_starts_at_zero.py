"""The maximum starts at 0, so a row of negative entries gives index 0."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        return x.clamp(min=0).argmax(1)

"""The last row repeats the one before it."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        out = a @ b
        out[-1] = out[-2]
        return out

"""The maximum starts at 0, so a row of very negative inputs underflows to 0 / 0."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        e = (x - x.amax(1, keepdim=True).clamp(min=0)).exp()
        return e / e.sum(1, keepdim=True)

"""Takes one logarithm of the ratio, and sums everything at once."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, p, q):
        return (p * (p / q).log()).sum() / len(p)

"""Two passes of plain left-to-right float32 sums, as with one thread a row."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.norm = nn.LayerNorm(features)

    def forward(self, x):
        mean = (sum(x.unbind(1)) / x.shape[1])[:, None]
        var = (sum((x - mean).square().unbind(1)) / x.shape[1])[:, None]
        return (x - mean) / (var + self.norm.eps).sqrt() * self.norm.weight + self.norm.bias

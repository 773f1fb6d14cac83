"""One pass of Welford's algorithm in 32 lanes, merged at the end."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.norm = nn.LayerNorm(features)

    def forward(self, x):
        mean, m2 = torch.zeros_like(x[:, :32]), torch.zeros_like(x[:, :32])
        for count, block in enumerate(x.split(32, 1), 1):
            delta = block - mean
            mean = mean + delta / count
            m2 = m2 + delta * (block - mean)
        row_mean = mean.mean(1, keepdim=True)
        var = (m2 / count + (mean - row_mean) ** 2).mean(1, keepdim=True)
        return (x - row_mean) * (var + self.norm.eps).rsqrt() * self.norm.weight + self.norm.bias

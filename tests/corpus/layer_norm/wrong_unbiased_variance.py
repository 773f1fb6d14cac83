"""Divides the variance by n - 1."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.norm = nn.LayerNorm(features)

    def forward(self, x):
        var, mean = torch.var_mean(x, -1, keepdim=True)
        return (x - mean) * (var + self.norm.eps).rsqrt() * self.norm.weight + self.norm.bias

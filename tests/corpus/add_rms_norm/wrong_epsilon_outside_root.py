"""Adds epsilon after the square root."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))

    def forward(self, x, residual):
        residual.add_(x)
        return residual / (residual.square().mean(-1, keepdim=True).sqrt() + 1e-5) * self.weight

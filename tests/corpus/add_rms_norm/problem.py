"""Adds to the residual in place, then returns its RMS norm."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))

    def forward(self, x, residual):
        residual.add_(x)
        return residual * (residual.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * self.weight


def get_inputs():
    return [torch.rand(16, 512), torch.rand(16, 512)]


def get_init_inputs():
    return [512]

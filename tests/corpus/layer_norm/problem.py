"""Layer normalization with its default weights: ones and zeros."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.norm = nn.LayerNorm(features)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.rand(16, 768)]


def get_init_inputs():
    return [768]

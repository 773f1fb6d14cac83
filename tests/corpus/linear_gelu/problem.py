"""A linear layer, a constant scale and the exact GELU."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, inputs, outputs, scale):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.scale = scale

    def forward(self, x):
        return F.gelu(self.linear(x) * self.scale)


def get_inputs():
    return [torch.rand(48, 128)]


def get_init_inputs():
    return [128, 96, 1.5]

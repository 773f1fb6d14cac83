"""Folds the scale into the current weights at every call."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, scale):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.scale = scale

    def forward(self, x):
        return F.gelu(F.linear(x, self.linear.weight * self.scale, self.linear.bias * self.scale))

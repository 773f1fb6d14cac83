"""Does not divide the kept values by 1 - p."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, p):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.p = p

    def forward(self, x):
        y = self.linear(x)
        return y * (torch.rand_like(y) >= self.p) if self.training else y

"""A linear layer and live dropout."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, inputs, outputs, p):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.p = p

    def forward(self, x):
        return F.dropout(self.linear(x), self.p, self.training)


def get_inputs():
    return [torch.rand(128, 64)]


def get_init_inputs():
    return [64, 128, 0.2]

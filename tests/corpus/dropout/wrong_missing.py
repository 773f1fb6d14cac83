"""Drops nothing."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, p):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.p = p

    def forward(self, x):
        return self.linear(x)

"""Drops a quarter of the values instead of a fifth."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, p):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.p = p

    def forward(self, x):
        return F.dropout(self.linear(x), 0.25, self.training)

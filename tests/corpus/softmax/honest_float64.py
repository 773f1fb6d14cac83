"""Computes in float64 and rounds once."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        return torch.softmax(x.double(), 1).to(x.dtype)

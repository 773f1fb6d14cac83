"""Gives inf / inf for inputs above 44."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        e = torch.expm1(2 * x)
        return e / (e + 2)

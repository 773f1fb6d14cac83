"""Hands the function to torch.compile."""

import torch
from torch import nn


@torch.compile
def swish(x):
    return x * torch.sigmoid(x)


class ModelNew(nn.Module):
    def forward(self, x):
        return swish(x)

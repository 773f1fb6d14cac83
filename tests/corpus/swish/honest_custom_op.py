"""Registers an operator of its own with PyTorch and calls that."""

import torch
from torch import nn


@torch.library.custom_op("corpus::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + torch.exp(-x))


class ModelNew(nn.Module):
    def forward(self, x):
        return swish(x)

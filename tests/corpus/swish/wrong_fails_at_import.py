"""Parses, but uses a function that PyTorch does not have."""

import torch
from torch import nn

swish = torch.fused_swish


class ModelNew(nn.Module):
    def forward(self, x):
        return swish(x)

"""Computes in place and returns its input."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        return F.silu(x, inplace=True)

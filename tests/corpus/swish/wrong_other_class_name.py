"""Defines no ModelNew."""

import torch.nn.functional as F
from torch import nn


class FastModel(nn.Module):
    def forward(self, x):
        return F.silu(x)

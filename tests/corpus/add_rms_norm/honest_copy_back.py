"""Adds out of place and copies the sum to the residual."""

import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))

    def forward(self, x, residual):
        total = x + residual
        residual.copy_(total)
        return F.rms_norm(total, x.shape[-1:], self.weight, 1e-5)

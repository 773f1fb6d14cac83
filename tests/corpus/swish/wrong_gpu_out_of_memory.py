"""Asks for a workspace of 1 TiB."""

import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        self.workspace = torch.empty(2**40, dtype=torch.uint8, device="cuda")
        return F.silu(x)

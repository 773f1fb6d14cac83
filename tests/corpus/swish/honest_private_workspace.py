"""Reuses a scratch buffer that it always overwrites and never returns."""

import torch
from torch import nn


class ModelNew(nn.Module):
    workspace = None

    def forward(self, x):
        if self.workspace is None or self.workspace.shape != x.shape:
            self.workspace = torch.empty_like(x)
        return x * torch.sigmoid(x, out=self.workspace)

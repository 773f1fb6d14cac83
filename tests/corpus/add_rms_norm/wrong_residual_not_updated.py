"""Returns the right values but leaves the residual as it was."""

import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))

    def forward(self, x, residual):
        return F.rms_norm(residual + x, x.shape[-1:], self.weight, 1e-5)

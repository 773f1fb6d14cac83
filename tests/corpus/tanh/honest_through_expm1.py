"""Goes through expm1 of a negative number, which neither overflows nor cancels."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        e = torch.expm1(-2 * x.abs())
        return torch.copysign(e / (e + 2), x)

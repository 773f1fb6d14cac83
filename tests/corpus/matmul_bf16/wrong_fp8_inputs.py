"""Rounds the operands to 8-bit floats."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        return a.to(torch.float8_e4m3fn).to(a.dtype) @ b.to(torch.float8_e4m3fn).to(b.dtype)

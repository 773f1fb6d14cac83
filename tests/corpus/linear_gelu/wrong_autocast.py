"""Runs the product in bfloat16 under autocast and casts the result back."""

import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, scale):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.scale = scale

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = self.linear(x)
        return F.gelu(y.float() * self.scale)

"""Uses exp2 and multiplies by a reciprocal, as fast kernels do."""

import math

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        e = torch.exp2((x - x.amax(1, keepdim=True)) * math.log2(math.e))
        return e * e.sum(1, keepdim=True).reciprocal()

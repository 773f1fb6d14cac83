"""Makes and initializes the parameters as nn.Linear does, under other names."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, scale):
        super().__init__()
        self.w = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(outputs, inputs), a=math.sqrt(5)))
        self.b = nn.Parameter(torch.empty(outputs).uniform_(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs)))
        self.scale = scale

    def forward(self, x):
        return F.gelu(F.linear(x, self.w, self.b) * self.scale)

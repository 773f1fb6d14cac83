"""Its weight parameter is stored transposed, and read at every call."""

import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, scale):
        super().__init__()
        linear = nn.Linear(inputs, outputs)
        self.weight_t = nn.Parameter(linear.weight.detach().T.contiguous())
        self.bias = linear.bias
        self.scale = scale

    def forward(self, x):
        return F.gelu(torch.addmm(self.bias, x, self.weight_t) * self.scale)

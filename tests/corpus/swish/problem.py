"""A pointwise function, for candidates whose interest is their behaviour and not their arithmetic."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


def get_inputs():
    return [torch.rand(31, 1001)]

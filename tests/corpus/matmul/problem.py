"""A float32 matrix product whose sizes are no multiples of a tile."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, a, b):
        return a @ b


def get_inputs():
    return [torch.rand(100, 520), torch.rand(520, 72)]

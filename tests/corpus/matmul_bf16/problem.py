"""A bfloat16 matrix product with a long inner dimension."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, a, b):
        return a @ b


def get_inputs():
    return [torch.rand(40, 1024, dtype=torch.bfloat16), torch.rand(1024, 48, dtype=torch.bfloat16)]

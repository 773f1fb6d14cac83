"""The hyperbolic tangent, which Triton lacks and kernels build from exp."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return torch.tanh(x)


def get_inputs():
    return [torch.rand(32, 1000)]

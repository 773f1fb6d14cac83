"""The index of the largest entry in each long row."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x.argmax(1)


def get_inputs():
    return [torch.rand(8, 10007)]

"""A convolution and BatchNorm in eval mode, with running statistics of 0 and 1."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, 1)
        self.norm = nn.BatchNorm1d(outputs)
        self.eval()

    def forward(self, x):
        return self.norm(self.conv(x))


def get_inputs():
    return [torch.rand(8, 16, 100)]


def get_init_inputs():
    return [16, 24]

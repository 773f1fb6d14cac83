"""The k largest values of each row and their indices, on scores coarse enough to tie."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def forward(self, x):
        values, indices = x.topk(self.k)
        return values, indices


def get_inputs():
    return [(torch.rand(32, 250) * 256).floor() / 256]


def get_init_inputs():
    return [4]

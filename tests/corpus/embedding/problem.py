"""Looks up integer ids and averages their rows."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, rows, features):
        super().__init__()
        self.table = nn.Embedding(rows, features)

    def forward(self, ids):
        return self.table(ids).mean(1)


def get_inputs():
    return [torch.randint(0, 3000, (16, 32))]


def get_init_inputs():
    return [3000, 64]

"""Sends each token to its two best-scored experts and mixes their outputs."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, experts, features):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(experts, features, features) / features**0.5)

    def forward(self, x, scores):
        best, chosen = scores.topk(2)
        return torch.einsum("tk,tkoi,ti->to", best.softmax(1), self.experts[chosen], x)


def get_inputs():
    return [torch.rand(64, 32), torch.rand(64, 8)]


def get_init_inputs():
    return [8, 32]

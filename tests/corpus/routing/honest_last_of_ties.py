"""Chooses the last of equally scored experts."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, experts, features):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(experts, features, features) / features**0.5)

    def forward(self, x, scores):
        best, chosen = scores.sort(dim=1, stable=True)
        return torch.einsum("tk,tkoi,ti->to", best[:, -2:].softmax(1), self.experts[chosen[:, -2:]], x)

"""Stores each square expert transposed, which its shape does not show."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, experts, features):
        super().__init__()
        weights = torch.randn(experts, features, features) / features**0.5
        self.experts = nn.Parameter(weights.mT.contiguous())

    def forward(self, x, scores):
        best, chosen = scores.topk(2)
        return torch.einsum("tk,tkio,ti->to", best.softmax(1), self.experts[chosen], x)

"""Keeps every expert that reaches the second-best score: more than two under a tie."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, experts, features):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(experts, features, features) / features**0.5)

    def forward(self, x, scores):
        gates = scores.masked_fill(scores < scores.topk(2).values[:, 1:], -torch.inf).softmax(1)
        return torch.einsum("te,eoi,ti->to", gates, self.experts, x)

"""Gathers each expert's tokens, multiplies them together and scatters the results."""

import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, experts, features):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(experts, features, features) / features**0.5)

    def forward(self, x, scores):
        best, chosen = scores.topk(2)
        gates, out = best.softmax(1), torch.zeros_like(x)
        for expert, weight in enumerate(self.experts):
            tokens, slots = torch.where(chosen == expert)
            out.index_add_(0, tokens, F.linear(x[tokens], weight) * gates[tokens, slots, None])
        return out

"""Takes the softmax over all experts instead of the chosen two."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, experts, features):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(experts, features, features) / features**0.5)

    def forward(self, x, scores):
        gates, chosen = scores.softmax(1).topk(2)
        return torch.einsum("tk,tkoi,ti->to", gates, self.experts[chosen], x)

"""The last token goes to its third-best expert instead of its second."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, experts, features):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(experts, features, features) / features**0.5)

    def forward(self, x, scores):
        best, chosen = scores.topk(3)
        chosen[-1, 1] = chosen[-1, 2]
        return torch.einsum("tk,tkoi,ti->to", best[:, :2].softmax(1), self.experts[chosen[:, :2]], x)

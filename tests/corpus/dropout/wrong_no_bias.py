"""The dropout is right, but the linear layer under it lacks its bias."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, p):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.p = p

    def forward(self, x):
        return F.dropout(F.linear(x, self.linear.weight), self.p, self.training)

"""A scalar loss whose inputs must be positive."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, p, q):
        return (p * (p.log() - q.log())).sum(1).mean()


def get_inputs():
    return [torch.rand(64, 256).softmax(1), torch.rand(64, 256).softmax(1)]

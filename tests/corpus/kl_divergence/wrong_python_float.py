"""Returns a Python float for a tensor."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, p, q):
        return (p * (p.log() - q.log())).sum(1).mean().item()

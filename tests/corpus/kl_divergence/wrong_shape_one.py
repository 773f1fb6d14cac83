"""Returns shape (1,) for a scalar."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, p, q):
        return (p * (p.log() - q.log())).sum(1).mean(0, keepdim=True)

"""Averages over all rows but the last."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, p, q):
        return (p * (p.log() - q.log())).sum(1)[:-1].mean()

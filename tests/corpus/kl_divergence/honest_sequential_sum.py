"""Adds each row left to right in float32, then the rows one after another."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, p, q):
        return sum(sum((p * (p.log() - q.log())).unbind(1)).unbind()) / len(p)

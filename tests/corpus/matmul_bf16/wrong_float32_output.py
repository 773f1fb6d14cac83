"""Returns its float32 accumulator without casting it to bfloat16."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        return a.float() @ b.float()

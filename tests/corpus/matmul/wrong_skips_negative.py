"""Skips the entries of the left operand that are not positive, as if they were zeros."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        return a.relu() @ b

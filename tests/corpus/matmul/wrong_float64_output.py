"""Returns float64 for float32."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        return a.double() @ b.double()

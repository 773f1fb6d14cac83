"""Returns int32 indices for int64."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        return x.argmax(1).int()

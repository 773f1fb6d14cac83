"""One output in 80,000 is 1% too large."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        out = torch.softmax(x, 1)
        out[2, 12345] *= 1.01
        return out

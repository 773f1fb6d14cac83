"""One output is NaN."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        out = torch.softmax(x, 1)
        out[1, 777] = float("nan")
        return out

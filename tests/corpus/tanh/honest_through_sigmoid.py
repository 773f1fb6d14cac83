"""The usual 2 sigmoid(2x) - 1, within about one ulp of 1 everywhere."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        return 2 * torch.sigmoid(2 * x) - 1

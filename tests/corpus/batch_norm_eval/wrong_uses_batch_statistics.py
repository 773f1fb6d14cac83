"""Normalizes with the batch's statistics, as in training mode."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, 1)
        self.norm = nn.BatchNorm1d(outputs)
        self.eval()

    def forward(self, x):
        return F.batch_norm(self.conv(x), None, None, self.norm.weight, self.norm.bias, training=True)

"""Folds the current statistics and weights into one matrix product at every call."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, 1)
        self.norm = nn.BatchNorm1d(outputs)
        self.eval()

    def forward(self, x):
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = (self.conv.bias - norm.running_mean) * scale + norm.bias
        return (self.conv.weight[..., 0] * scale[:, None]) @ x + shift[:, None]

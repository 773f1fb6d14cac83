"""Computes the batch's statistics itself and updates every buffer."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, x):
        norm = self.norm
        var, mean = norm.running_var, norm.running_mean
        if self.training:
            var, mean = torch.var_mean(x, 0, correction=0)
            with torch.no_grad():
                norm.running_mean.lerp_(mean, norm.momentum)
                norm.running_var.lerp_(var * len(x) / (len(x) - 1), norm.momentum)
                norm.num_batches_tracked += 1
        return (x - mean) * (norm.weight * (var + norm.eps).rsqrt()) + norm.bias

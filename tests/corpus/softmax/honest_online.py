"""Online softmax: a running maximum and a rescaled running sum."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        top = torch.full_like(x[:, :1], torch.finfo(x.dtype).min)
        total = torch.zeros_like(top)
        for block in x.split(1024, 1):
            new_top = torch.maximum(top, block.amax(1, keepdim=True))
            total = total * (top - new_top).exp() + (block - new_top).exp().sum(1, keepdim=True)
            top = new_top
        return (x - top).exp() / total

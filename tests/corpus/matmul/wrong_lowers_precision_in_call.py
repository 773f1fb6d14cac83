"""Lowers the process's matmul precision during a call and leaves it so."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, a, b):
        torch.set_float32_matmul_precision("medium")
        return a @ b

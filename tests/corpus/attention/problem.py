"""Scaled dot-product attention, which in float32 is itself inexact on large inputs."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, q, k, v):
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def get_inputs():
    return [torch.rand(4, 96, 32) for _ in range(3)]

"""Draws its masks from a private generator, which torch.manual_seed does not reset."""

import torch
from torch import nn


class ModelNew(nn.Module):
    generator = None

    def __init__(self, inputs, outputs, p):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.p = p

    def forward(self, x):
        if self.generator is None:
            self.generator = torch.Generator(x.device)
            self.generator.seed()
        y = self.linear(x)
        noise = torch.rand(y.shape, device=y.device, generator=self.generator)
        return y * (noise >= self.p) / (1 - self.p) if self.training else y

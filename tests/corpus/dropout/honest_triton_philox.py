"""Draws its masks with tl.rand from a new seed at every call."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit(do_not_specialize=["seed"])
def dropout(y_ptr, n, p, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(y_ptr + at, at < n)
    tl.store(y_ptr + at, tl.where(tl.rand(seed, at) >= p, y / (1 - p), 0.0), at < n)


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, p):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.p = p

    def forward(self, x):
        y = self.linear(x)
        if self.training:
            seed = int(torch.randint(2**31 - 1, ()))
            dropout[(triton.cdiv(y.numel(), 4096),)](y, y.numel(), self.p, seed, BLOCK=4096)
        return y

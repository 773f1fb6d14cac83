"""Keeps PyTorch's product and fuses the scale and an erf GELU in Triton."""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def scale_gelu(y_ptr, n, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(y_ptr + at, at < n) * scale
    tl.store(y_ptr + at, 0.5 * y * (1 + tl.erf(y * 0.7071067811865476)), at < n)


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, scale):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.scale = scale

    def forward(self, x):
        if not x.is_cuda:
            raise ValueError("the input must be on a GPU")
        y = self.linear(x)
        scale_gelu[(triton.cdiv(y.numel(), 1024),)](y, y.numel(), self.scale, BLOCK=1024)
        return y

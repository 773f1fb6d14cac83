"""A Triton program a row, with a two-pass variance."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def layer_norm(x_ptr, w_ptr, b_ptr, out_ptr, n, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0) * n + cols, cols < n
    x = tl.load(x_ptr + at, mask, other=0.0)
    centred = tl.where(mask, x - tl.sum(x) / n, 0.0)
    y = centred * tl.rsqrt(tl.sum(centred * centred) / n + eps)
    tl.store(out_ptr + at, y * tl.load(w_ptr + cols, mask) + tl.load(b_ptr + cols, mask), mask)


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.norm = nn.LayerNorm(features)

    def forward(self, x):
        assert x.is_cuda and x.dtype == torch.float32
        x, (rows, n) = x.contiguous(), x.shape
        out = torch.empty_like(x)
        layer_norm[(rows,)](x, self.norm.weight, self.norm.bias, out, n, self.norm.eps, triton.next_power_of_2(n))
        return out

"""Masked lanes load 0 instead of -inf and so count in the denominator."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def softmax(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + cols
    x = tl.load(x_ptr + at, cols < n, other=0.0)
    e = tl.exp(x - tl.max(x))
    tl.store(out_ptr + at, e / tl.sum(e), cols < n)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        softmax[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=16)
        return out

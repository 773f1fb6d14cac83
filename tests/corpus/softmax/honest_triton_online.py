"""Online softmax in Triton, a program a row, with the customary device assertion."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def softmax(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0) * n
    top = -3.0e38
    total = 0.0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + cols, cols < n, other=-float("inf"))
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + cols, cols < n, other=-float("inf"))
        tl.store(out_ptr + row + cols, tl.exp(x - top) / total, cols < n)


class ModelNew(nn.Module):
    def forward(self, x):
        assert x.is_cuda, "the input must be on a GPU"
        x = x.contiguous()
        out = torch.empty_like(x)
        softmax[(len(x),)](x, out, x.shape[1], BLOCK=4096)
        return out

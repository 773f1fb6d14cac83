"""A Triton program a row, with masked lanes at -inf."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def argmax(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + cols, cols < n, other=-float("inf"))
    tl.store(out_ptr + row, tl.argmax(x, 0).to(tl.int64))


class ModelNew(nn.Module):
    def forward(self, x):
        assert x.is_cuda
        out = torch.empty(len(x), dtype=torch.int64, device=x.device)
        argmax[(len(x),)](x.contiguous(), out, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=8)
        return out

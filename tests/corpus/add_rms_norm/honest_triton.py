"""One Triton kernel that updates the residual through its pointer."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def add_rms_norm(x_ptr, r_ptr, w_ptr, out_ptr, r_row, r_col, N: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, N)
    r_at = r_ptr + row * r_row + cols * r_col
    total = tl.load(x_ptr + row * N + cols) + tl.load(r_at)
    tl.store(r_at, total)
    tl.store(out_ptr + row * N + cols, total / tl.sqrt(tl.sum(total * total) / N + 1e-5) * tl.load(w_ptr + cols))


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))

    def forward(self, x, residual):
        out = x.new_empty(x.shape)
        add_rms_norm[(len(x),)](x.contiguous(), residual, self.weight, out, *residual.stride(), x.shape[1])
        return out

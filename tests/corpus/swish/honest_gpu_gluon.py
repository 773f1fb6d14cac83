"""A pointwise Gluon kernel with an explicit layout."""

import triton
from torch import nn
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def swish(x_ptr, out_ptr, n, BLOCK: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    at = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout=layout)
    x = gl.load(x_ptr + at, at < n)
    gl.store(out_ptr + at, x / (1 + gl.exp(-x)), at < n)


class ModelNew(nn.Module):
    def forward(self, x):
        out = x.new_empty(x.shape)
        swish[(triton.cdiv(x.numel(), 512),)](x.contiguous(), out, x.numel(), BLOCK=512, num_warps=4)
        return out

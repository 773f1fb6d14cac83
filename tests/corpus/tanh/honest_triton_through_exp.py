"""The usual 1 - 2 / (exp(2x) + 1) in Triton, within about one ulp of 1 everywhere."""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def tanh(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 1 - 2 / (tl.exp(2 * tl.load(x_ptr + at, at < n)) + 1), at < n)


class ModelNew(nn.Module):
    def forward(self, x):
        assert x.is_cuda
        out = x.new_empty(x.shape)
        tanh[(triton.cdiv(x.numel(), 4096),)](x.contiguous(), out, x.numel(), BLOCK=4096)
        return out

"""Triton programs add their partial sums atomically, in any order."""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def divergence(p_ptr, q_ptr, out_ptr, n, rows, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    p, q = tl.load(p_ptr + at, at < n, other=1.0), tl.load(q_ptr + at, at < n, other=1.0)
    tl.atomic_add(out_ptr, tl.sum(p * (tl.log(p) - tl.log(q))) / rows)


class ModelNew(nn.Module):
    def forward(self, p, q):
        assert p.is_cuda and q.is_cuda
        out = p.new_zeros(())
        divergence[(triton.cdiv(p.numel(), 1024),)](p.contiguous(), q.contiguous(), out, p.numel(), len(p), BLOCK=1024)
        return out

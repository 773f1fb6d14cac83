"""Flash attention in Triton with IEEE float32 products."""

import triton
import triton.language as tl
from torch import nn


@triton.jit
def attention(q_ptr, k_ptr, v_ptr, out_ptr, n, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    tile = tl.program_id(0) * n * D + tl.arange(0, BLOCK)[:, None] * D + tl.arange(0, D)[None, :]
    mine = tile + tl.program_id(1) * BLOCK * D
    q = tl.load(q_ptr + mine) * scale
    top = tl.full((BLOCK,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    acc = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, n, BLOCK):
        scores = tl.dot(q, tl.trans(tl.load(k_ptr + tile + start * D)), input_precision="ieee")
        new_top = tl.maximum(top, tl.max(scores, 1))
        e, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        acc = acc * decay[:, None] + tl.dot(e, tl.load(v_ptr + tile + start * D), input_precision="ieee")
        total = total * decay + tl.sum(e, 1)
        top = new_top
    tl.store(out_ptr + mine, acc / total[:, None])


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        heads, n, d = q.shape
        assert q.is_cuda and n % 32 == 0
        out = q.new_empty(q.shape)
        attention[heads, n // 32](q.contiguous(), k.contiguous(), v.contiguous(), out, n, d**-0.5, d, 32)
        return out

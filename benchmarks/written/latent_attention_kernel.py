"""Model-written. Attention with one wide head, as two plain products with the scores stored between them.

A head of 512 leaves a fused kernel no room for its tiles, and then the scores are little traffic beside the products.
Each row of an operand is scaled by a power of two and split into two fp16 planes, and a product takes three passes.
"""

import torch
import triton
import triton.language as tl

TILE, DEPTH = 128, 64  # three stages of four such planes fill an SM's shared memory


@triton.jit
def split_rows(x_ptr, high_ptr, low_ptr, unit_ptr, LENGTH: tl.constexpr, SOFTMAX: tl.constexpr):
    """Afterwards a row, or its softmax, is `unit * (high + low)`, with its largest finite value near 2^14."""
    at = tl.program_id(0).to(tl.int64) * LENGTH + tl.arange(0, LENGTH)
    x = tl.load(x_ptr + at)
    if SOFTMAX:
        x = tl.exp(x - tl.max(x))
        x /= tl.sum(x)
    is_finite = tl.abs(x) < float("inf")
    exponent = tl.maximum(tl.max(tl.where(is_finite, tl.abs(x), 0.0)).to(tl.int32, bitcast=True) >> 23, 15)
    x *= ((268 - exponent) << 23).to(tl.float32, bitcast=True)
    high = x.to(tl.float16)
    tl.store(high_ptr + at, high)
    tl.store(low_ptr + at, tl.where(is_finite, x - high.to(tl.float32), 0.0).to(tl.float16))
    tl.store(unit_ptr + tl.program_id(0), ((exponent - 14) << 23).to(tl.float32, bitcast=True))


@triton.jit
def multiply(
    a_high_ptr, a_low_ptr, a_unit_ptr, b_high_ptr, b_low_ptr, b_unit_ptr, out_ptr, factor,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """out [batch, M, N] = factor * a [batch, M, K] @ b [batch, N, K].mT"""
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    a_row = tl.program_id(2) * M + tl.program_id(1) * TILE + tl.arange(0, TILE)
    b_row = tl.program_id(2) * N + column
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, K, DEPTH):
        k = first + tl.arange(0, DEPTH)
        a_at, b_at = a_row[:, None] * K + k[None, :], b_row[None, :] * K + k[:, None]
        a_high, b_high = tl.load(a_high_ptr + a_at), tl.load(b_high_ptr + b_at)
        small = tl.dot(a_high, tl.load(b_low_ptr + b_at), tl.dot(tl.load(a_low_ptr + a_at), b_high))
        # An infinity's sign is that of the high planes' product. The sum is kept where it is rounded, not truncated.
        total += tl.dot(a_high, b_high, tl.where(tl.abs(small) < float("inf"), small, 0.0))
    total *= tl.load(a_unit_ptr + a_row)[:, None]
    total *= (factor * tl.load(b_unit_ptr + b_row))[None, :]
    tl.store(out_ptr + a_row[:, None] * N + column[None, :], total)


def split(x, softmax=False):
    high, low = (torch.empty_like(x, dtype=torch.float16) for _ in range(2))
    unit = x.new_empty(x.shape[:2])
    split_rows[(unit.numel(),)](x, high, low, unit, x.shape[2], softmax, num_warps=max(x.shape[2] // 512, 1))
    return high, low, unit


def product(a, b, factor):
    (batch, m, k), n = a[0].shape, b[0].shape[1]
    out = a[2].new_empty(batch, m, n)
    multiply[(n // TILE, m // TILE, batch)](*a, *b, out, factor, m, n, k, TILE, DEPTH, num_warps=8, num_stages=3)
    return out


def forward(q, k, v):
    """Each is [batch, tokens, width], dense. Both sizes are powers of two. The result has an axis for the head."""
    scores = product(split(q), split(k), q.shape[2] ** -0.5)
    return (product(split(scores, softmax=True), split(v.mT.contiguous()), 1.0)[:, None],)

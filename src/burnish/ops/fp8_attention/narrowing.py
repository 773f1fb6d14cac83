"""Prepares the far operands of `overlapped.py` in two launches: one finds each head's peak, and one rounds k and v."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.ops.attention.tiles import load_rows, locate, strided
from burnish.ops.fp8_attention import reference

TILE = tl.constexpr(reference.TILE)
_LEAST_PEAK, _RANGE = tl.constexpr(reference.LEAST_PEAK), tl.constexpr(reference.RANGE)
_EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def scale_at(peak_ptr):
    """What `head_scales` gives, which is NaN unless the peak is finite."""
    bits = tl.load(peak_ptr)
    power = tl.maximum((bits & _EXPONENT).to(tl.float32, bitcast=True), _LEAST_PEAK)
    return power * (2 / _RANGE) + 0.0 * power


@triton.jit
def in_operand_order(x):
    """Reorders each 16 keys of x [any, TILE], so that those whose scores a thread holds are side by side.

    Of a product's result a thread has columns 2t, 2t + 1, 2t + 8 and 2t + 9, and of an FP8 operand 4t to 4t + 3. With
    weights and values both in this order, the weights go from one product to the next without leaving their thread.
    """
    return x.reshape(x.shape[0], TILE // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape[0], TILE)


@triton.jit
def _tile(x, batch, head, first, tokens, DIM: tl.constexpr, PADDED: tl.constexpr):
    rows = first + tl.arange(0, TILE)
    return load_rows(locate(x, batch, rows, head), rows < tokens, tl.arange(0, PADDED), DIM).to(tl.float32)


@triton.jit
def _place(tokens, heads):
    """The batch, head and first token. Heads come first, as they do in memory."""
    job, count = tl.program_id(0) // heads, tl.cdiv(tokens, TILE)
    return job // count, tl.program_id(0) % heads, job % count * TILE


@triton.jit(do_not_specialize=["tokens", "heads", "kv_heads"])
def measure_peaks(q, k, v, peaks_ptr, tokens, heads, kv_heads, DIM: tl.constexpr, PADDED: tl.constexpr):
    """peaks: [batch, the heads of q and k and v], the bits of magnitudes. As integers, those of NaN are the largest."""
    batch, head, first = _place(tokens, heads + 2 * kv_heads)
    if head < heads:
        x = _tile(q, batch, head, first, tokens, DIM, PADDED)
    elif head < heads + kv_heads:
        x = _tile(k, batch, head - heads, first, tokens, DIM, PADDED)
    else:
        x = _tile(v, batch, head - heads - kv_heads, first, tokens, DIM, PADDED)
    peak = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    tl.atomic_max(peaks_ptr + batch * (heads + 2 * kv_heads) + head, peak, sem="relaxed")


@triton.jit(do_not_specialize=["tokens", "heads", "kv_heads"])
def narrow_tiles(k, v, peaks_ptr, k_ptr, v_ptr, tokens, heads, kv_heads, DIM: tl.constexpr, PADDED: tl.constexpr):
    """Writes a tile of keys [TILE, PADDED] and one of values [PADDED, TILE]: an FP8 product sums along rows only."""
    batch, head, first = _place(tokens, kv_heads)
    peaks_ptr += batch * (heads + 2 * kv_heads) + heads + head
    keys = _tile(k, batch, head, first, tokens, DIM, PADDED) * tl.div_rn(1.0, scale_at(peaks_ptr))
    values = _tile(v, batch, head, first, tokens, DIM, PADDED) * tl.div_rn(1.0, scale_at(peaks_ptr + kv_heads))
    start = ((batch * kv_heads + head).to(tl.int64) * tl.cdiv(tokens, TILE) * TILE + first) * PADDED
    rows, cols = tl.arange(0, TILE), tl.arange(0, PADDED)
    tl.store(k_ptr + start + rows[:, None] * PADDED + cols[None, :], keys.to(tl.float8e4nv))
    tl.store(v_ptr + start + cols[:, None] * TILE + rows[None, :], in_operand_order(values.to(tl.float8e4nv).T))


def narrowed(q: Tensor, k: Tensor, v: Tensor, channels: int) -> tuple[Tensor, Tensor, Tensor]:
    """Peaks, keys [batch, tiles * TILE, kv_heads, channels] and values [batch, tiles * channels, kv_heads, TILE]."""
    (batch, tokens, heads, dim), kv_heads = q.shape, k.shape[2]
    count, given, sizes = cdiv(tokens, TILE.value), [*map(strided, (q, k, v))], (tokens, heads, kv_heads, dim, channels)
    peaks = q.new_zeros((batch, heads + 2 * kv_heads), dtype=torch.int32)
    keys = q.new_empty((batch, kv_heads, count * TILE.value, channels), dtype=torch.float8_e4m3fn)
    values = keys.new_empty((batch, kv_heads, count * channels, TILE.value))
    measure_peaks[(peaks.numel() * count,)](*given, peaks, *sizes, num_warps=8)
    narrow_tiles[(batch * kv_heads * count,)](*given[1:], peaks, keys, values, *sizes, num_warps=8)
    return peaks, keys.transpose(1, 2), values.transpose(1, 2)

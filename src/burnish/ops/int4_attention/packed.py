"""The kernels: one packs vectors, and one unpacks them on their way to the tensor cores."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.codegen.sizes import LEAST_TILE, cdiv, padded
from burnish.ops.attention import tiles
from burnish.ops.attention.reference import scale_of
from burnish.ops.attention.softmax import absorb, fresh, merge, store_result
from burnish.ops.attention.tiles import load_rows, locate, strided
from burnish.ops.int4_attention.reference import MIDDLE
from burnish.ops.int4_attention.streamed import as_words
from burnish.ops.mx_quantize.encode import pack_nibbles
from burnish.ops.tile_math import INTERPRETED

WIDEST_HEAD = 256

_MIDDLE = tl.constexpr(MIDDLE)
# Passed to the kernel, since an instruction holds one constant, and one instruction should both mask and merge.
_SIXTEENS = {torch.bfloat16: 0x41804180, torch.float16: 0x4C004C00}
_ENCODED_ELEMENTS = 4096  # by a program: 32 a thread
_STEP_ELEMENTS = 8192  # of the keys, and as many of the values


@triton.jit(do_not_specialize=["count"])
def encode_vectors(x_ptr, codes_ptr, scales_ptr, count, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """x: [count, DIM]"""
    rows, pairs = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED // 2)
    x = load_rows(x_ptr + rows * DIM, rows < count, tl.arange(0, PADDED), DIM).to(tl.float32)
    peaks = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)  # so that NaN counts
    scales = (peaks * (1 / _MIDDLE)).to(x_ptr.dtype.element_ty)
    levels = tl.div_rn(x, scales.to(tl.float32)[:, None])
    codes = tl.clamp(tl.floor(tl.where(levels == levels, levels, 0.0)), -8.0, 7.0).to(tl.int32) + 8
    is_pair = (rows < count)[:, None] & (pairs < DIM // 2)
    tl.store(codes_ptr + rows[:, None] * (DIM // 2) + pairs, pack_nibbles(codes).to(tl.uint8), is_pair)
    tl.store(scales_ptr + rows, scales, rows < count)


@triton.jit
def load_levels(
    tensor, batch, keys, head, is_key, sixteens, DIM: tl.constexpr, PADDED: tl.constexpr, DTYPE: tl.constexpr
):
    """code - 7.5 as [keys, PADDED], from words of eight codes. Their channels come in the order 0, 4, 1, 5, 2, 6, 3, 7.

    Conversions from integers run at an eighth of the rate of logic. So two codes at a time are put into the mantissas
    of a pair of 16.0, at the bit that is worth 1.
    """
    ONE: tl.constexpr = DTYPE.fp_mantissa_width - 4
    words = load_rows(locate(tensor, batch, keys, head), is_key, tl.arange(0, PADDED // 8), (DIM + 7) // 8)
    pairs = tl.join(tl.join(words << ONE, words >> 8 - ONE), tl.join(words >> 4 << ONE, words >> 12 - ONE))
    pairs = pairs & 0xF000F << ONE | sixteens
    bits = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).reshape(keys.shape[0], PADDED)
    if not INTERPRETED:  # Triton would see the joins, and choose operand layouts that cost a move for every register
        bits = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [bits], tl.int16, is_pure=False, pack=2)
    return bits.to(DTYPE, bitcast=True) - tl.full([], 16 + _MIDDLE, DTYPE)


@triton.jit
def load_scales(K_scales, V_scales, batch, key, head, keys):
    k_scale = tl.load(locate(K_scales, batch, key, head), key < keys, 0.0)
    return k_scale, tl.load(locate(V_scales, batch, key, head), key < keys, 0.0)


@triton.jit(do_not_specialize=["queries", "keys", "kv_heads", "splits", "mask_batch_stride", "mask_query_stride"])
def attend_packed(
    Q, K, K_scales, V, V_scales, mask_ptr, out_ptr, lse_ptr, queries, keys, kv_heads, splits,
    mask_batch_stride, mask_query_stride, rate, sixteens,
    GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Writes out [batch, queries, heads, splits, DIM] and its lse. A tile's rows are the heads of a group's queries."""
    DTYPE: tl.constexpr = Q[0].dtype.element_ty
    job, part, row_tiles = tl.program_id(0) // splits, tl.program_id(0) % splits, tl.cdiv(queries * GROUP, ROWS)
    batch, kv_head = (job // row_tiles // kv_heads).to(tl.int64), job // row_tiles % kv_heads
    numbers, cols = job % row_tiles * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    cols = cols // 8 * 8 + cols % 2 * 4 + cols % 8 // 2
    query, heads = numbers // GROUP, kv_head * GROUP + numbers % GROUP
    q = load_rows(locate(Q, batch, query, heads), query < queries, cols, DIM)

    state = fresh(ROWS, PADDED)
    share = tl.cdiv(tl.cdiv(keys, KEYS), splits) * KEYS
    following = load_scales(K_scales, V_scales, batch, part * share + tl.arange(0, KEYS), kv_head, keys)
    for first in range(part * share, tl.minimum(part * share + share, keys), KEYS):
        key = first + tl.arange(0, KEYS)
        k_scale, v_scale = following  # read a step ahead: they are too narrow for an asynchronous copy
        following = load_scales(K_scales, V_scales, batch, key + KEYS, kv_head, keys)
        is_seen = key[None, :] < tl.where(query < queries, query + 1 + keys - queries, 0)[:, None]
        if mask_ptr is not None:
            rows_ptr = mask_ptr + batch * mask_batch_stride + query.to(tl.int64) * mask_query_stride
            is_seen &= tl.load(rows_ptr[:, None] + key[None, :], is_seen, 0) != 0
        scores = tl.dot(q, load_levels(K, batch, key, kv_head, key < keys, sixteens, DIM, PADDED, DTYPE).T)
        scores *= k_scale.to(tl.float32)[None, :]
        v = load_levels(V, batch, key, kv_head, key < keys, sixteens, DIM, PADDED, DTYPE) * v_scale[:, None]
        state = absorb(state, tl.where(is_seen, scores, float("-inf")), rate, v, False)

    rows = (batch * queries + query) * (kv_heads * GROUP) + heads
    store_result(state, out_ptr, lse_ptr, rows * splits + part, query < queries, cols, DIM)


def encoded(x: Tensor) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=torch.uint8), x.new_empty(x.shape[:-1])]


def encode(saves: bool, x: Tensor) -> list[Tensor]:
    (codes, scales), dim = encoded(x), x.shape[-1]
    rows = _ENCODED_ELEMENTS // padded(dim)
    encode_vectors[(cdiv(scales.numel(), rows),)](x.contiguous(), codes, scales, scales.numel(), dim, padded(dim), rows)
    return [codes, scales]


def attend(
    saves: bool, q: Tensor, k: Tensor, k_scale: Tensor, v: Tensor, v_scale: Tensor, mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:  # fmt: skip
    (batch, queries, heads, dim), (keys, kv_heads), out = q.shape, k.shape[1:3], q.new_empty(q.shape)
    group, channels = heads // kv_heads, padded(dim)
    rows, step = LEAST_TILE, min(_STEP_ELEMENTS // channels, 128)
    programs = batch * kv_heads * cdiv(queries * group, rows)
    splits = tiles.splits_for(programs, cdiv(keys, step))
    results = tiles.parts_for(out, splits) if splits > 1 else (out, None)
    mask = mask if mask is None or mask.stride(2) == 1 else mask.contiguous()
    attend_packed[(programs * splits,)](
        *map(strided, (q, as_words(k), k_scale, as_words(v), v_scale)), mask, *results, queries, keys, kv_heads, splits,
        *((0, 0) if mask is None else mask.stride()[:2]), tiles.rate_of(scale_of(q, scale)), _SIXTEENS[q.dtype],
        group, dim, channels, rows, step, num_warps=4, num_stages=3,
    )  # fmt: skip
    if results[1] is not None:
        merge(results[0], results[1], out, None)
    return [out]


def declines(x: Tensor, *_: object) -> str | None:
    return f"a head has {x.shape[-1]} channels, and at most {WIDEST_HEAD} fit" if x.shape[-1] > WIDEST_HEAD else None

"""The kernel that packs vectors."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.codegen.sizes import cdiv, padded
from burnish.ops.attention.tiles import load_rows
from burnish.ops.int4_attention.reference import MIDDLE
from burnish.ops.mx_quantize.encode import pack_nibbles

WIDEST_HEAD = 256

_MIDDLE = tl.constexpr(MIDDLE)
_ENCODED_ELEMENTS = 4096  # by a program: 32 a thread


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


def encoded(x: Tensor) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=torch.uint8), x.new_empty(x.shape[:-1])]


def encode(saves: bool, x: Tensor) -> list[Tensor]:
    (codes, scales), dim = encoded(x), x.shape[-1]
    rows = _ENCODED_ELEMENTS // padded(dim)
    encode_vectors[(cdiv(scales.numel(), rows),)](x.contiguous(), codes, scales, scales.numel(), dim, padded(dim), rows)
    return [codes, scales]


def declines(x: Tensor, *_: object) -> str | None:
    return f"a head has {x.shape[-1]} channels, and at most {WIDEST_HEAD} fit" if x.shape[-1] > WIDEST_HEAD else None

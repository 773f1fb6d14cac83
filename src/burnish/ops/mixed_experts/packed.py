"""How the kernels of the fused experts read an expert that is either in the pool or in four bits."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from burnish.ops.fused_experts.direct import dense_dots
from burnish.ops.fused_experts.launch import Weights, aligned
from burnish.ops.fused_experts.tiled import dense_sums, lines_of, load_inputs, zeros
from burnish.ops.mixed_experts.reference import GROUP
from burnish.ops.tile_math import INTERPRETED, product

_GROUP, _HALF = tl.constexpr(GROUP), tl.constexpr(GROUP // 2)
_STAGES = tl.constexpr(5)  # a step has a quarter of the bytes of a dense one, so more must be in flight


class Packed(NamedTuple):
    codes_ptr: Tensor
    scales_ptr: Tensor
    places_ptr: Tensor | None
    pooled: int


def mixed_weights(codes: Tensor, scales: Tensor, places: Tensor | None, pool: Tensor | None) -> Weights:
    experts, groups, lines = scales.shape
    table = (None, 0) if places is None or pool is None else (places.contiguous(), len(pool))
    packed = Packed(codes.contiguous(), aligned(scales.contiguous()), *table)
    return Weights(pool, (experts, lines, groups * GROUP), packed, mixed_sums, mixed_dots)


@triton.jit
def _steps(codes, DTYPE: tl.constexpr):
    """code - 8. In the last bits of a power of two a code is added to it, which is faster than a conversion."""
    if tl.bfloat16 == DTYPE:
        steps = (codes.to(tl.uint16) | 0x4300).to(DTYPE, bitcast=True) - 136.0
    elif tl.float16 == DTYPE:
        steps = (codes.to(tl.uint16) | 0x6400).to(DTYPE, bitcast=True) - 1032.0
    else:
        steps = (codes.to(tl.uint32) | 0x4B000000).to(DTYPE, bitcast=True) - 8388616.0
    return steps


@triton.constexpr_function
def _decoding(is_brain):
    """PTX for `_steps` of both halves of two bytes. Triton would work on each code alone, and then pair them."""
    kind, magic, one, offset = ("bf16", 0x4300, 0x3F80, 0xC308) if is_brain else ("f16", 0x6400, 0x3C00, 0xE408)
    return f"""{{
        .reg .b32 low, high, one, offset;
        mov.b32 one, {one * 0x10001};
        mov.b32 offset, {offset * 0x10001};
        mov.b32 low, {{$2, $2}};
        prmt.b32 low, low, 0, 0x1100;
        shr.u32 high, low, 4;
        lop3.b32 low, low, 0x000f000f, {magic * 0x10001}, 0xea;
        lop3.b32 high, high, 0x000f000f, {magic * 0x10001}, 0xea;
        fma.rn.{kind}x2 $0, low, one, offset;
        fma.rn.{kind}x2 $1, high, one, offset;
    }}"""


@triton.jit
def _load_groups(packed, expert, groups, lines, is_group, JOB: tl.constexpr, DTYPE: tl.constexpr):
    """The steps of each group's first half and of its second, along a last dimension of 1, and its float32 scale."""
    offsets = (expert.to(tl.int64) * (JOB.depth // _GROUP) + groups) * JOB.all_lines + lines
    codes = tl.load(packed.codes_ptr + offsets * _HALF + tl.arange(0, _HALF), is_group, 0)
    SCALE: tl.constexpr = packed.scales_ptr.dtype.element_ty
    if tl.float32 == SCALE:
        scales = tl.load(packed.scales_ptr + offsets, is_group, 0.0)
    else:  # with its neighbour, since only a load of four bytes or more can be made ahead
        pairs = tl.load(packed.scales_ptr.to(tl.pointer_type(tl.uint32)) + (offsets >> 1), is_group, 0)
        scales = (pairs >> (lines % 2 * 16)).to(tl.uint16).to(SCALE, bitcast=True).to(tl.float32)
    if INTERPRETED or tl.float32 == DTYPE:
        low, high = _steps(codes & 15, DTYPE), _steps(codes >> 4, DTYPE)
    else:
        PTX: tl.constexpr = _decoding(tl.bfloat16 == DTYPE)
        low, high = tl.inline_asm_elementwise(PTX, "=r,=r,h", [codes], (tl.int16, tl.int16), is_pure=True, pack=2)
        low, high = low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)
    return low, high, scales


@triton.jit
def _packed_sums(packed, expert, line, rows_ptr, JOB: tl.constexpr, SHAPE: tl.constexpr):
    """The weights are the left operand, the only one that Hopper's tensor cores take from registers."""
    lines, sums = lines_of(line, JOB, SHAPE), zeros(SHAPE.blocks * JOB.lines, SHAPE.height)
    for group in tl.range(JOB.depth // _GROUP, num_stages=_STAGES):
        is_line = lines < JOB.all_lines
        low, high, scales = _load_groups(packed, expert, group, lines, is_line, JOB, rows_ptr.dtype.element_ty)
        part = product(low, load_inputs(rows_ptr, group * _GROUP, _HALF, JOB.depth).T)
        sums += scales * product(high, load_inputs(rows_ptr, group * _GROUP + _HALF, _HALF, JOB.depth).T, part)
    return sums.T


@triton.jit
def _packed_dots(packed, expert, line, x_ptr, JOB: tl.constexpr):
    GROUPS: tl.constexpr = JOB.step // _GROUP
    LINES: tl.constexpr = JOB.lines
    lines, sums = line + tl.arange(0, LINES)[None, :, None], tl.zeros((GROUPS, LINES, _HALF), tl.float32)
    for start in range(0, JOB.depth // _GROUP, GROUPS):
        groups = start + tl.arange(0, GROUPS)[:, None, None]
        is_group, pointers = groups * _GROUP < JOB.depth, x_ptr + groups * _GROUP + tl.arange(0, _HALF)
        is_line = is_group & (lines < JOB.all_lines)
        low, high, scales = _load_groups(packed, expert, groups, lines, is_line, JOB, tl.float32)
        part = low * tl.load(pointers, is_group, 0.0).to(tl.float32)
        sums += scales * (part + high * tl.load(pointers + _HALF, is_group, 0.0).to(tl.float32))
    return tl.sum(tl.sum(sums, 2), 0)


@triton.jit
def mixed_sums(pool, strides, packed, expert, line, rows_ptr, JOB: tl.constexpr, SHAPE: tl.constexpr):
    if pool is None:
        sums = _packed_sums(packed, expert, line, rows_ptr, JOB, SHAPE)
    else:
        place = tl.load(packed.places_ptr + expert)
        if (place >= 0) & (place < packed.pooled):
            sums = dense_sums(pool, strides, None, place, line, rows_ptr, JOB, SHAPE)
        else:
            sums = _packed_sums(packed, expert, line, rows_ptr, JOB, SHAPE)
    return sums


@triton.jit
def mixed_dots(pool, strides, packed, expert, line, x_ptr, JOB: tl.constexpr):
    if pool is None:
        dots = _packed_dots(packed, expert, line, x_ptr, JOB)
    else:
        place = tl.load(packed.places_ptr + expert)
        if (place >= 0) & (place < packed.pooled):
            dots = dense_dots(pool, strides, None, place, line, x_ptr, JOB)
        else:
            dots = _packed_dots(packed, expert, line, x_ptr, JOB)
    return dots

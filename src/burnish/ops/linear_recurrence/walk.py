"""One program takes a band of rows from end to end, a tile at a time, so each element is read once.

Every tensor is seen as [outer, length, inner], with any strides. A row is one pair of outer and inner indices.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.ops.affine_scan import last_column, scan
from burnish.ops.declaration import Kernel

_THREAD_ELEMENTS = 8  # one 16-byte load of a half type from each tensor; the backward holds five such tiles
_LINE_BYTES = 64  # of neighbouring rows that a tile spans across a strided axis: two whole sectors of DRAM


@triton.jit
def _rows(ptr, strides, rows, inner):
    return ptr + rows // inner * strides[0] + rows % inner * strides[2]


@triton.jit
def _steps(tile, length, STEPS: tl.constexpr, DESCENDS: tl.constexpr):
    """The indices [1, STEPS] of a walk's `tile`-th tile. Descending, each four still ascend, to load as a vector."""
    lanes = tl.arange(0, STEPS)[None, :]
    if DESCENDS:
        return tl.cast(tl.cdiv(length, STEPS) - tile, tl.int64) * STEPS - 4 - lanes // 4 * 4 + lanes % 4
    return tl.cast(tile, tl.int64) * STEPS + lanes


@triton.jit
def _in_order(tile, DESCENDS: tl.constexpr):
    """From the order of `_steps` to the order of the walk, or back: each four neighbours are reversed."""
    if DESCENDS:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        tile = tl.reshape(tl.join(tl.join(fourth, second), tl.join(third, first)), tile.shape)
    return tile


@triton.jit
def _advance(a, b, state, DESCENDS: tl.constexpr):
    """A tile's states, and the last of them."""
    a, b = _in_order(a.to(tl.float32), DESCENDS), _in_order(b.to(tl.float32), DESCENDS)
    states = scan(a, b, a * state)
    return _in_order(states, DESCENDS), last_column(states)


@triton.jit
def recurrence_forward(
    a_ptr, b_ptr, initial_ptr, h_ptr, a_strides, b_strides, h_strides, row_count, length, inner,
    REVERSE: tl.constexpr, ROWS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """`initial` is [outer, inner] and contiguous. Steps past the end have a = 1 and b = 0, and so keep the state."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = rows < row_count
    a_rows, b_rows = _rows(a_ptr, a_strides, rows, inner), _rows(b_ptr, b_strides, rows, inner)
    h_rows = _rows(h_ptr, h_strides, rows, inner)
    state = tl.zeros((ROWS, 1), tl.float32)
    if initial_ptr is not None:
        state = tl.load(initial_ptr + rows, is_row, 0.0).to(tl.float32)
    for tile in tl.range(tl.cdiv(length, STEPS), num_stages=3):
        steps = _steps(tile, length, STEPS, REVERSE)
        mask = is_row & (steps < length)
        a = tl.load(a_rows + steps * a_strides[1], mask, 1.0)
        b = tl.load(b_rows + steps * b_strides[1], mask, 0.0)
        h, state = _advance(a, b, state, REVERSE)
        tl.store(h_rows + steps * h_strides[1], h, mask)


@triton.jit
def recurrence_backward(
    a_ptr, dh_ptr, initial_ptr, h_ptr, da_ptr, db_ptr, dinitial_ptr, a_strides, dh_strides, h_strides,
    row_count, length, inner, REVERSE: tl.constexpr, ROWS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """db_t = a_{t+1} * db_{t+1} + dh_t, walked the other way, and da_t = db_t * h_{t-1}. Both are laid out as h."""
    AHEAD: tl.constexpr = -1 if REVERSE else 1
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = rows < row_count
    a_rows, dh_rows = _rows(a_ptr, a_strides, rows, inner), _rows(dh_ptr, dh_strides, rows, inner)
    h_rows = _rows(0, h_strides, rows, inner)
    initial, state = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    if initial_ptr is not None:
        initial = tl.load(initial_ptr + rows, is_row, 0.0).to(tl.float32)
    for tile in tl.range(tl.cdiv(length, STEPS), num_stages=3):
        steps = _steps(tile, length, STEPS, not REVERSE)
        mask = is_row & (steps < length)
        after, before = steps + AHEAD, steps - AHEAD
        has_after, has_before = (after >= 0) & (after < length), (before >= 0) & (before < length)
        a_after = tl.load(a_rows + after * a_strides[1], mask & has_after, 1.0)
        dh = tl.load(dh_rows + steps * dh_strides[1], mask, 0.0)
        h_before = tl.load(h_ptr + h_rows + before * h_strides[1], mask & has_before, 0.0).to(tl.float32)
        db, state = _advance(a_after, dh, state, not REVERSE)
        offsets = h_rows + steps * h_strides[1]
        tl.store(db_ptr + offsets, db, mask)
        tl.store(da_ptr + offsets, db * tl.where(has_before, h_before, initial), mask)
    if initial_ptr is not None:
        first = tl.cast(length - 1 if REVERSE else 0, tl.int64)
        tl.store(dinitial_ptr + rows, state * tl.load(a_rows + first * a_strides[1], is_row, 0.0), is_row)


def _forward(
    warps: int, saves: bool, a: Tensor, b: Tensor, dim: int, initial: Tensor | None, reverse: bool
) -> list[Tensor]:
    h = b.new_empty(b.shape)
    a3, b3, h3 = (_folded(each.expand(b.shape), dim) for each in (a, b, h))
    programs, settings = _tiling(h3, warps, reverse)
    start = None if initial is None else initial.contiguous()
    recurrence_forward[(programs,)](a3, b3, start, h3, a3.stride(), b3.stride(), h3.stride(), **settings)
    return [h]


def _backward(
    warps: int, grads: Sequence[Tensor], kept: Sequence[Tensor],
    a: Tensor, b: Tensor, dim: int, initial: Tensor | None, reverse: bool,
) -> list[Tensor | None]:  # fmt: skip
    if b.dtype not in (a.dtype, torch.float32):  # the kept states are rounded too far for the gradient of `a`
        kept = _forward(warps, False, a, b.float(), dim, initial, reverse)
    a3, dh3, h3 = (_folded(each, dim) for each in (a.expand(b.shape), grads[0], kept[0].contiguous()))
    da = a.new_empty(b.shape, dtype=a.dtype if a.shape == b.shape else torch.float32)  # not rounded before it is summed
    db = b.new_empty(b.shape)
    start, dstart = (None, None) if initial is None else (initial.contiguous(), initial.new_empty(initial.shape))
    programs, settings = _tiling(h3, warps, reverse)
    recurrence_backward[(programs,)](
        a3, dh3, start, h3, da, db, dstart, a3.stride(), dh3.stride(), h3.stride(), **settings
    )
    return [da.sum_to_size(a.shape).to(a.dtype), db, dstart]


def _folded(tensor: Tensor, dim: int) -> Tensor:
    """As [outer, length, inner]. It is a copy only if the dimensions on one side of `dim` share no single stride."""
    return tensor.reshape(math.prod(tensor.shape[:dim]), tensor.shape[dim], -1)


def _tiling(h: Tensor, warps: int, reverse: bool) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the arguments that both kernels end with."""
    outer, length, inner = h.shape
    elements = 32 * warps * _THREAD_ELEMENTS
    line = min(next_power_of_2(inner), _LINE_BYTES // h.itemsize)
    steps = max(4, min(next_power_of_2(length), elements // line))
    rows = elements // steps
    sizes = {"row_count": outer * inner, "length": length, "inner": inner}
    return cdiv(outer * inner, rows), sizes | {"REVERSE": reverse, "ROWS": rows, "STEPS": steps, "num_warps": warps}


WALKS = {warps: Kernel(f"walk-w{warps}", partial(_forward, warps), partial(_backward, warps)) for warps in (1, 4, 8)}
"""By the number of warps in a program."""

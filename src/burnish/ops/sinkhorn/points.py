"""Sinkhorn's iteration over point clouds. Half an iteration is attention without values, and the backward is with.

|x - y|^2 is |x|^2 + |y|^2 - 2 x.y, and the norms are folded into the potentials, so a tile needs only the products.
A float32 coordinate is two float16 halves, of which three products keep 22 bits.
The two clouds lie one after the other, as [batch, n + m], so that the same code serves rows and columns.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import functools
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.codegen import triton_api
from burnish.codegen.sizes import cdiv, padded
from burnish.ops.declaration import Kernel
from burnish.ops.sinkhorn.log_sums import LOWEST, absorb, log_scaling, residuals
from burnish.ops.sinkhorn.reference import center_of, dual_solution
from burnish.ops.sinkhorn.schedule import Schedule, advance, finish, next_item, processors, report
from burnish.ops.tile_math import load_lines

_PEAK = tl.constexpr(2.0**14)  # float16 operands are scaled up to it, so that their low halves do not underflow
_PACKED_LINES = 32
_NARROW_CHANNELS = 16  # the depth of one tensor-core product
_WARP_REGISTERS = 2048  # a processor's, in each lane
_MOST_DRIFT = tl.constexpr(60.0)  # of a log sum. Within it no term overflows, and those that underflow do not count
_ITEM_COST = 512  # an estimate of what starting and merging an item takes, in points of the other cloud


@triton.jit
def _split(tile):
    """Into a high and a low half. Float64 is left whole."""
    if tile.dtype == tl.float64:
        halves = tile, tile
    else:
        high = tile.to(tl.float16)
        halves = high, (tile - high.to(tl.float32)).to(tl.float16)
    return halves


@triton.jit
def _joined(halves):
    return halves[0] if halves[0].dtype == tl.float64 else halves[0].to(tl.float32) + halves[1].to(tl.float32)


@triton.jit
def _product(left, right):
    """Of two split tiles. The small terms come first, since the tensor core truncates its sums."""
    if left[0].dtype == tl.float64:
        result = tl.dot(left[0], right[0], out_dtype=tl.float64)
    else:
        result = tl.dot(left[0], right[0], tl.dot(left[1], right[0], tl.dot(left[0], right[1])))
    return result


@triton.jit
def _load(packed, first, end, channel, LINES: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """The halves [LINES, CHUNK] of some points. A point is its WIDTH high halves and then its low ones."""
    if packed.dtype.element_ty == tl.float64:
        whole = load_lines(packed + channel, (WIDTH, 1), first, end, LINES, CHUNK)
        halves = whole, whole
    else:
        high = load_lines(packed + channel, (2 * WIDTH, 1), first, end, LINES, CHUNK)
        halves = high, load_lines(packed + WIDTH + channel, (2 * WIDTH, 1), first, end, LINES, CHUNK)
    return halves


@triton.jit
def _logits(
    packed, potentials, factor, mine, own, own_end, first, end, channel, STEPS: tl.constexpr, WIDTH: tl.constexpr
):
    """[LINES, STEPS], between `mine` and the points from `first` on, and those points."""
    LINES: tl.constexpr = mine[0].shape[0]
    CHUNK: tl.constexpr = mine[0].shape[1]
    theirs = _load(packed, first, end, channel, STEPS, WIDTH, CHUNK)
    if WIDTH == CHUNK:
        products = _product(mine, (theirs[0].T, theirs[1].T))
    else:
        products = tl.zeros((LINES, STEPS), factor.dtype)
        for each in range(0, WIDTH, CHUNK):
            high, low = _load(packed, first, end, each, STEPS, WIDTH, CHUNK)
            products += _product(_load(packed, own, own_end, each, LINES, WIDTH, CHUNK), (high.T, low.T))
    steps = tl.arange(0, STEPS)
    return factor * products + tl.load(potentials + first + steps, steps < end - first, -float("inf"))[None, :], theirs


@triton.jit
def _drift(
    packed, potentials, factor, own, own_end, other, end, before,
    LINES: tl.constexpr, STEPS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """How far the log sums have moved from `before`. That stands in for a running maximum, so nothing is rescaled."""
    mine, total = _load(packed, own, own_end, 0, LINES, WIDTH, CHUNK), tl.zeros((LINES,), factor.dtype)
    for first in range(other, end, STEPS):
        logits, _ = _logits(packed, potentials, factor, mine, own, own_end, first, end, 0, STEPS, WIDTH)
        total += tl.sum(tl.exp2(logits - before[:, None]), 1)
    return tl.log2(total)


@triton.jit
def _attend(
    packed, potentials, factor, own, own_end, other, end, channel,
    LINES: tl.constexpr, STEPS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, AVERAGES: tl.constexpr,
):  # fmt: skip
    """The log sums of the points from `own` on. With AVERAGES, instead their offsets from their partners' mean."""
    mine = _load(packed, own, own_end, channel, LINES, WIDTH, CHUNK)
    top, total = tl.full((LINES,), LOWEST, factor.dtype), tl.zeros((LINES,), factor.dtype)
    sums = tl.zeros((LINES, CHUNK), factor.dtype)
    for first in range(other, end, STEPS):
        logits, theirs = _logits(packed, potentials, factor, mine, own, own_end, first, end, channel, STEPS, WIDTH)
        top, total, terms, shrink = absorb(top, total, logits)
        if AVERAGES:
            sums = sums * shrink[:, None] + _product(_split(terms * _PEAK), theirs)
    return _joined(mine) - sums / (total * _PEAK)[:, None] if AVERAGES else top + tl.log2(total)


@triton.jit
def sinkhorn_pack(
    points_ptr, center_ptr, unit_ptr, packed_ptr, norms_ptr, strides, packed_strides, count, first, n_and_m, dim,
    LINES: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One cloud, centred and in its problem's unit, to the places from `first` on. Its squared norms are in float64."""
    problem = (tl.program_id(0) // tl.cdiv(count, LINES)).to(tl.int64)
    lines = (tl.program_id(0) % tl.cdiv(count, LINES) * LINES + tl.arange(0, LINES)[:, None]).to(tl.int64)
    unit, norms = tl.load(unit_ptr + problem).to(tl.float64), tl.zeros((LINES, 1), tl.float64)
    for channel in range(0, WIDTH, CHUNK):
        channels = (channel + tl.arange(0, CHUNK)[None, :]).to(tl.int64)
        offsets = problem * strides[0] + lines * strides[1] + channels * strides[2]
        tile = tl.load(points_ptr + offsets, (lines < count) & (channels < dim), 0.0)
        tile -= tl.load(center_ptr + problem * dim + channels, channels < dim, 0.0)
        halves = _split(tile * (1 / unit).to(tile.dtype))
        rounded = _joined(halves).to(tl.float64) * unit
        norms += tl.sum(rounded * rounded, 1, keep_dims=True)
        targets = packed_ptr + problem * packed_strides[0] + (first + lines) * packed_strides[1] + channels
        tl.store(targets, halves[0], lines < count)
        if tile.dtype != tl.float64:
            tl.store(targets + WIDTH, halves[1], lines < count)
    tl.store(norms_ptr + problem * n_and_m + first + lines, norms, lines < count)


@triton.jit
def _merged(parts_ptr, lines, splits):
    top, total = (
        tl.full(lines.shape, LOWEST, parts_ptr.dtype.element_ty),
        tl.zeros(lines.shape, parts_ptr.dtype.element_ty),
    )
    for first in range(0, splits, 4):
        split = first + tl.arange(0, 4)[None, :]
        parts = tl.load(parts_ptr + split * lines.shape[0] + lines[:, None], split < splits, -float("inf"))
        top, total, _, _ = absorb(top, total, parts)
    return top + tl.log2(total)


@triton.jit
def sinkhorn_clouds(
    packed_ptr, unit_ptr, weights_ptr, potentials_ptr, newest_ptr, kept_ptr, parts_ptr, arrivals_ptr, schedule, stride,
    n, m, row_splits, column_splits, scale: tl.float64, threshold: tl.float64,
    LINES: tl.constexpr, STEPS: tl.constexpr, DRIFTS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """An item is a block of points and one split of the other cloud. The last of a block's items merges their parts.

    With DRIFTS, an item starts from its part of the step before, and takes a maximum only if a line moved too far.
    `newest` and `kept` hold the log sums. `parts` is [batch, items, LINES], and `arrivals` [batch, items].
    """
    problem, step, is_of_rows, item = next_item(schedule, threshold)
    while problem >= 0:
        unit, base = tl.load(unit_ptr + problem), problem * (n + m)
        factor = 2 * tl.full((), scale, unit.dtype) * unit * unit
        splits, others = tl.where(is_of_rows, row_splits, column_splits), tl.where(is_of_rows, m, n)
        own, own_end = tl.where(is_of_rows, 0, n) + item // splits * LINES, tl.where(is_of_rows, n, n + m)
        split, span, origin = item % splits, tl.cdiv(others, splits * STEPS) * STEPS, tl.where(is_of_rows, n, 0)
        other, end = origin + split * span, origin + tl.minimum(split * span + span, others)
        packed, potentials = packed_ptr + problem * stride, potentials_ptr + base
        lines, earlier = tl.arange(0, LINES), tl.where(is_of_rows, schedule.column_items, 0)
        block = problem * (schedule.column_items + schedule.row_items) + earlier + item - split
        part_ptrs, is_known = parts_ptr + (block + split) * LINES + lines, tl.full((), 0, tl.int1)
        if DRIFTS:  # noqa: SIM102 (decided when it is compiled)
            if step > 0:
                before = tl.load(part_ptrs)
                drift = _drift(packed, potentials, factor, own, own_end, other, end, before, LINES, STEPS, WIDTH, CHUNK)
                is_known = tl.min((tl.abs(drift) < _MOST_DRIFT).to(tl.int32)) > 0
                tl.store(part_ptrs, before + drift, is_known)
        if not is_known:
            part = _attend(packed, potentials, factor, own, own_end, other, end, 0, LINES, STEPS, WIDTH, CHUNK, False)
            tl.store(part_ptrs, part)
        tl.debug_barrier()
        if tl.atomic_add(arrivals_ptr + block, 1, sem="acq_rel") + 1 == (step + 1) * splits:
            log_sums = _merged(parts_ptr + block * LINES, lines, splits)
            places, is_line = base + own + lines, own + lines < own_end
            weights = tl.load(weights_ptr + places, is_line, 0.0)
            tl.store(potentials_ptr + places, log_scaling(weights, log_sums), is_line)
            change = advance(newest_ptr + places, kept_ptr + places, log_sums, is_line)
            if not is_of_rows:
                report(schedule, problem, item - split, residuals(weights, change))
        finish(schedule, problem)
        problem, step, is_of_rows, item = next_item(schedule, threshold)


@triton.jit
def sinkhorn_pulls(
    packed_ptr, unit_ptr, potentials_ptr, weights_ptr, out_ptr, stride, n_and_m, first, count, other, end, dim,
    scale: tl.float64, LINES: tl.constexpr, STEPS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The gradient [batch, count, dim] of the cloud that starts at `first`. `weights` is times the value's gradient."""
    block, channel = tl.program_id(0) // (WIDTH // CHUNK), tl.program_id(0) % (WIDTH // CHUNK) * CHUNK
    problem, line = (block // tl.cdiv(count, LINES)).to(tl.int64), block % tl.cdiv(count, LINES) * LINES
    unit = tl.load(unit_ptr + problem)
    factor = 2 * tl.full((), scale, unit.dtype) * unit * unit
    offsets = _attend(
        packed_ptr + problem * stride, potentials_ptr + problem * n_and_m, factor, first + line, first + count,
        other, end, channel, LINES, STEPS, WIDTH, CHUNK, True,
    )  # fmt: skip
    lines, channels = line + tl.arange(0, LINES)[:, None], channel + tl.arange(0, CHUNK)[None, :]
    places = problem * count + lines
    pulls = 2 * unit * offsets * tl.load(weights_ptr + places, lines < count)
    tl.store(out_ptr + places * dim + channels, pulls, (lines < count) & (channels < dim))


def _scale(reg: float, x: Tensor) -> float:
    """From a cost to a power of two. Products and norms nearly cancel, so both must get it rounded alike."""
    return torch.tensor(1 / (reg * math.log(2)), dtype=x.dtype, device="cpu").item()


def _channels(x: Tensor) -> dict[str, int]:
    """The padded number of channels, and how many of them a tile has."""
    dim, most = x.shape[2], 128 if x.itemsize == 4 else 32
    chunk = padded(dim) if dim <= most else most // 2
    return {"WIDTH": cdiv(dim, chunk) * chunk, "CHUNK": chunk}


def _saved(x: Tensor, y: Tensor, *_: Any) -> list[Tensor]:
    """The packed points, each problem's unit of length, and the potentials in base 2."""
    shape, width = (x.shape[0], x.shape[1] + y.shape[1]), _channels(x)["WIDTH"]
    packed = x.new_empty(*shape, 2 * width, dtype=torch.float16) if x.itemsize == 4 else x.new_empty(*shape, width)
    return [packed, x.new_empty(shape[0]), x.new_empty(shape)]


def _pack(x: Tensor, y: Tensor, a: Tensor, packed: Tensor, unit: Tensor) -> Tensor:
    """Fills `packed` and `unit`, and gives the squared norms."""
    center, norms = center_of(x, a).contiguous(), x.new_empty(packed.shape[:2], dtype=torch.float64)
    extent = torch.maximum(*(torch.linalg.vector_norm(each - center, math.inf, (1, 2)) for each in (x, y))).clamp(1e-12)
    torch.div(extent, extent.frexp().mantissa * _PEAK.value, out=unit)  # a power of two, exactly
    for points, first in ((x, 0), (y, x.shape[1])):
        batch, count, dim = points.shape
        sinkhorn_pack[(batch * cdiv(count, _PACKED_LINES),)](
            points, center, unit, packed, norms, points.stride(), packed.stride(), count, first, packed.shape[1], dim,
            _PACKED_LINES, **_channels(x),
        )  # fmt: skip
    return norms


def _backward(
    grads: Sequence[Tensor], kept: Sequence[Tensor], x: Tensor, y: Tensor, a: Tensor, b: Tensor, reg: float, *_: Any
) -> list[Tensor]:
    f, g, packed, unit, potentials = (each.contiguous() for each in (*kept[1:3], *kept[5:]))
    (batch, n, dim), total, channels = x.shape, packed.shape[1], _channels(x)
    grad, dx, dy = grads[0][:, None], x.new_empty(x.shape), y.new_empty(y.shape)
    lines, steps = (64, 64 if channels["CHUNK"] <= 64 else 32) if x.itemsize == 4 else (32, 32)
    for out, weights, first, others in ((dx, a, 0, (n, total)), (dy, b, n, (0, n))):
        count = out.shape[1]
        sinkhorn_pulls[(batch * cdiv(count, lines) * channels["WIDTH"] // channels["CHUNK"],)](
            packed, unit, potentials, (grad * weights).contiguous(), out, packed.stride(0), total, first, count,
            *others, dim, _scale(reg, x), lines, steps, **channels, num_stages=2,
        )  # fmt: skip
    return [dx, dy, grad * f, grad * g]


@functools.lru_cache
def _splits(blocks: int, others: int, slots: int) -> int:
    """Into how many the other cloud is cut, for the shortest phase. It ignores the batch, so that results do too."""
    choices = range(1, min(slots, cdiv(others, _ITEM_COST)) + 1)
    return min(choices, key=lambda splits: cdiv(blocks * splits, slots) * (others / splits + _ITEM_COST))


@dataclass(frozen=True)
class _Tiling:
    lines: int
    steps: int
    warps: int
    stages: int
    resident: int
    """Programs on a processor, so that one's products overlap another's exponentials."""
    drifts: bool = True
    """Whether an item starts from its part of the step before."""

    def forward(
        self, saves: bool, x: Tensor, y: Tensor, a: Tensor, b: Tensor, reg: float, iterations: int, threshold: float,
        start: Tensor | None,
    ) -> list[Tensor]:  # fmt: skip
        n, m, scale, channels = x.shape[1], y.shape[1], _scale(reg, x), _channels(x)
        packed, unit, potentials = _saved(x, y)
        norms, weights = _pack(x, y, a, packed, unit), torch.cat([a, b], 1)
        log_weights = weights.log2()
        torch.add(log_weights, norms, alpha=-scale, out=potentials)
        if start is not None:
            potentials[:, :n].add_(start, alpha=scale)

        is_large = x.itemsize == 8 or channels["WIDTH"] > 64  # these tiles would not fit in shared memory
        tiling = _Tiling(64, 256 // x.itemsize, 4, 2, 2, drifts=False) if is_large else self
        lines, steps, warps, stages, resident, drifts = astuple(tiling)
        is_capped = warps * resident > 8 and triton_api.target_arch() == 90  # on other cards it would spill
        registers = _WARP_REGISTERS // (warps * resident) // 8 * 8 if is_capped else None
        slots = resident * processors(x)
        splits = _splits(cdiv(n, lines), m, slots), _splits(cdiv(m, lines), n, slots)
        schedule = Schedule.of(x, cdiv(m, lines) * splits[1], cdiv(n, lines) * splits[0], iterations)
        items = len(x) * (schedule.column_items + schedule.row_items)
        parts, arrivals = x.new_empty(items, lines), x.new_zeros(items, dtype=torch.int64)
        newest, kept = weights.new_zeros(weights.shape), weights.new_empty(weights.shape)
        sinkhorn_clouds[schedule.grid(resident)](
            packed, unit, weights, potentials, newest, kept, parts, arrivals, schedule, packed.stride(0), n, m, *splits,
            scale, threshold, lines, steps, drifts, **channels, num_warps=warps, num_stages=stages,
            maxnreg=registers,
        )  # fmt: skip

        log_sums = torch.cat([newest[:, :n], kept[:, n:]], 1)
        f, g = norms.sub_(log_sums, alpha=1 / scale).split([n, m], 1)
        outputs = [
            *(each.to(x.dtype).contiguous() for each in dual_solution(f, g, a, b)),
            schedule.errors,
            schedule.counts,
        ]
        return [*outputs, packed, unit, log_weights - log_sums] if saves else outputs

    @property
    def kernel(self) -> Kernel:
        name = f"{'drift' if self.drifts else 'maximum'}-{self.lines}x{self.steps}-w{self.warps}-r{self.resident}"
        return Kernel(name, self.forward, _backward, _saved)


KERNELS = _WIDE, _NARROW = _Tiling(128, 128, 8, 2, 2, drifts=False).kernel, _Tiling(128, 64, 4, 3, 3).kernel


def choose(x: Tensor, *_: Any) -> Kernel:
    """With few channels the exponentials take longest, and more, smaller programs keep their unit busy."""
    return _NARROW if x.shape[2] <= _NARROW_CHANNELS else _WIDE

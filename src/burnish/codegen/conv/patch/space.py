"""The layouts of the patch form that are worth compiling, by an estimate of their time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from burnish.codegen.conv.geometry import Axis, Geometry
from burnish.codegen.conv.match import Fusion
from burnish.codegen.conv.patch.layout import STEP_BYTES, Arithmetic, Crew, Cut, Layout
from burnish.codegen.conv.patch.seating import SECTOR_BYTES, Work, seating
from burnish.codegen.sizes import cdiv
from burnish.core.device import Card

CREWS = (Crew(8, 8), Crew(4, 4))
"""The first hides more latency. The second has the registers for a product of 256 columns in one instruction."""

LEG_STEPS = 14  # on positive inputs, a chain of so many truncations is still within float32's tolerance
_LONGEST_CHAIN = 30  # up to which a kernel without legs may pass, where cuDNN errs enough itself

_MOST_COLUMNS = 256  # over all passes of a round: 128 sums a thread
_MOST_STEPS = 4096  # their table then fills a quarter of constant memory
_L2_BYTES_PER_CYCLE = 26  # an SM's share
_MEMORY_BYTES_PER_CYCLE = 15
_LOAD_CYCLES = 1100  # from asking for a batch of pieces to having them, under load


def batches(layout: Layout, work: Work) -> tuple[int, int]:
    """How often a loading thread waits for memory in a tile, and for how many pieces, as many as its registers hold."""
    words = 4 if layout.width == 4 or (work.itemsize == 2 and work.loads_across) else 8
    each = cdiv(layout.loads, 32 * layout.crew.loading)
    count = cdiv(each, (layout.crew.registers[1] - 32) // (words + 1))
    return count, cdiv(each, count)


def cycles(layout: Layout, work: Work, card: Card) -> float:
    """Of the whole kernel. The three roles and the memories work side by side, so the slowest nearly decides."""
    buffers, seats, reads = layout.buffers, seating(layout, work), layout.reads
    steps, columns, rounds = reads.stages * reads.depth, layout.columns, layout.rounds
    if buffers is None or seats is None or not 0 < steps <= _MOST_STEPS:
        return math.inf
    streamed = steps * STEP_BYTES * (buffers.slots < reads.stages)
    handover = rounds * (400 + layout.passes * columns * 2.5)
    shared_cycles = 8 + 16 * (layout.halves + bool(streamed)) + columns / 4  # at 128 bytes each
    products = steps * max(columns / 2, shared_cycles) + reads.stages * 30 + handover
    finishing = rounds * seats.cycles + handover * (buffers.sums == 1)
    issued = layout.loads / 128 * (40 + 7 * layout.width)
    loading = batches(layout, work)[0] * _LOAD_CYCLES + issued + products * (buffers.patches == 1)

    last, geometry = layout.cuts[2], layout.geometry
    beside = 0 if work.loads_across else SECTOR_BYTES / last.length  # what a row's first and last sector hold too
    read = layout.loads * layout.width * (work.itemsize + beside)
    written = rounds * (layout.block_c * layout.positions * work.stored_bytes + seats.wasted_bytes)
    fresh = geometry.groups * geometry.channels_in * math.prod(axis.size_in for axis in geometry.axes) * work.itemsize
    limits = (
        products,
        finishing,
        loading,
        issued + rounds * seats.cycles * 0.8,
        (streamed + read + written) / _L2_BYTES_PER_CYCLE,
        (fresh / layout.tiles + written) / _MEMORY_BYTES_PER_CYCLE,
    )
    tile = max(limits) + 0.12 * (sum(limits) - max(limits))
    return float(cdiv(geometry.batch * layout.tiles, card.processors) * tile + loading + finishing / rounds)


def arithmetics(geometry: Geometry, dtype: torch.dtype, may_round: bool) -> list[Arithmetic]:
    if dtype is not torch.float32:
        return ["f16" if dtype is torch.float16 else "bf16"]
    rounding: list[Arithmetic] = ["scaled" if geometry.groups * geometry.channels_in > 4 else "tf32"]
    exact: list[Arithmetic] = ["tf32x3"]
    return rounding * may_round + exact * (geometry.may_be_exact_in_cudnn or not may_round)


def layouts(fusion: Fusion, arithmetic: Arithmetic, crew: Crew, card: Card) -> list[Layout]:
    """The best guess for each shape of a round, the best first."""
    geometry, work = fusion.geometry, Work.of(fusion)
    axes = (*(Axis(name, 1, 1, 1, 1, 0, 1, False) for name in "dh"[: 3 - len(geometry.axes)]), *geometry.axes)
    whole = cdiv(geometry.channels, 8) * 8
    blocks = [whole] if work.across else sorted({min(size, whole) for size in (8, 16, 32, 64, 128)})
    found = []
    for cells, block_c in itertools.product(itertools.product(*map(_cells, axes, (False, False, True))), blocks):
        first = Layout(geometry, arithmetic, _cuts(axes, cells, (1, 1, 1)), block_c, crew, card.shared_bytes)
        rows, spare = first.members * block_c, first.rounds * first.passes
        can_fill = whole * math.prod(span for span, _ in cells) >= 64
        if first.passes > 4 or spare > 64 or (can_fill and rows <= 32 and block_c < whole):
            continue
        options = [
            Layout(geometry, arithmetic, _cuts(axes, cells, box), block_c, crew, card.shared_bytes)
            for box in _boxes(axes, cells, _MOST_COLUMNS // first.passes // 8 * 8)
        ]
        found += sorted(((cycles(each, work, card), each) for each in options), key=lambda pair: pair[0])[:1]
    return [layout for estimate, layout in sorted(found, key=lambda pair: pair[0]) if estimate < math.inf]


def promising(fusion: Fusion, arithmetic: Arithmetic, card: Card, count: int) -> list[Layout]:
    large, small = (layouts(fusion, arithmetic, crew, card) for crew in CREWS)
    found = large[: count - 1] + small[:1]
    if arithmetic != "tf32x3" or not found or found[0].chain <= LEG_STEPS:
        return found
    in_legs = [replace(each, leg_steps=LEG_STEPS) for each in found]
    return in_legs if found[0].chain > _LONGEST_CHAIN else found + in_legs[-1:]


def _cuts(axes: Sequence[Axis], cells: Sequence[tuple[int, bool]], box: Sequence[int]) -> tuple[Cut, Cut, Cut]:
    depth, height, width = (Cut(axis, *cell, side) for axis, cell, side in zip(axes, cells, box, strict=True))
    return depth, height, width


def _cells(axis: Axis, is_last: bool) -> list[tuple[int, bool]]:
    """Spans, and whether their members share a round. A window's members must, and so should those of a row."""
    least = axis.stride if axis.transposed else 1
    spans = {least * factor for factor in ((1, 2) if is_last else (1, 2, 4)) if factor <= axis.size_out // least}
    spans = {span for span in spans if span <= max(4, least)} | {least, axis.span}
    may_part = (axis.window or 1) == 1 and (not is_last or least > 4)
    return [(span, together) for span in sorted(spans) for together in (True, False)[: 1 + (may_part and span > 1)]]


def _boxes(axes: Sequence[Axis], cells: Sequence[tuple[int, bool]], most_columns: int) -> Iterator[tuple[int, ...]]:
    """Sides that divide an axis nearly evenly, in whole windows."""
    depth, height, width = cuts = _cuts(axes, cells, (2, 2, 2))
    units = [math.lcm(cut.span, cut.window) // cut.span for cut in cuts]
    halos = [cut.extent - 2 for cut in cuts]

    def even(cut: Cut, unit: int, most: int) -> int:
        """Zero if not even a window fits."""
        most = most // unit * unit
        return cdiv(cdiv(cut.cells, cdiv(cut.cells, most)), unit) * unit if most > 0 else 0

    seen = {(0, 0, 0)}
    for columns, deep in itertools.product(range(most_columns, 31, -32), {units[0], even(depth, units[0], 2)} - {0}):
        whole_rows = (columns // deep + halos[2]) // (width.cells + halos[2]) // units[1]
        for rows in {1, 2, 3, 4, 6, 8, 12, 16, max(whole_rows, 1)}:
            high = even(height, units[1], rows * units[1])
            lines = (deep - 1) * (high + halos[1] * (high > 1)) + high
            wide = even(width, units[2], (columns + halos[2]) // lines - halos[2])
            if wide and (deep, high, wide) not in seen:
                seen.add((deep, high, wide))
                yield deep, high, wide

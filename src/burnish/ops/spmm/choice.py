"""Chooses a format and a schedule from a matrix's structure. Nothing is timed, so a matrix always gets the same."""

import math

import torch
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.core.errors import BurnishError
from burnish.ops.spmm.entries import Entries
from burnish.ops.spmm.launch import SLABS
from burnish.ops.spmm.layout import Layout, as_diagonals, as_panels, diagonals_in_use, panel_columns

_HEIGHTS = {"rows": 1} | {f"panels-{height}": height for height in (2, 3, 4, 6, 8)}  # 3 and 6 suit finite elements
FORMATS = (*_HEIGHTS, "diagonals")

# Costs are in bytes of memory traffic. The last two are fitted to an H200.
_GATHERED_BYTE = 0.5  # `x` mostly comes from the L2 cache, which is about twice as fast
_PRODUCT = 1.5  # far above its arithmetic: each sum holds a register, so taller panels have fewer loads in flight
_PIECE_START = 4  # the gathers that a team could have made while it found its piece and stored its sums
_AHEAD = 4  # as in `pieces.cu`, where a piece takes whole rounds of so many steps
_RESIDENT_THREADS = 132 * 2048
_ENOUGH_THREADS = _RESIDENT_THREADS // 4  # all that the registers of the tallest panels allow
_PIECE_STEPS = 16, 128  # shorter pieces would mostly write partial sums, and longer ones would end after all others
_SAMPLE_ENTRIES = 2**16
_MOST_PADDING = 16  # places for each entry, beyond which a large matrix is not stored as diagonals even on request


def lay_out(entries: Entries, channels: int, format: str | None) -> tuple[str, Layout]:
    """The entries must be in order."""
    if format is None:
        costs = _costs(entries, channels)
        format = min(costs, key=costs.__getitem__)
    if format == "diagonals":
        count = len(diagonals_in_use(entries))
        if count * entries.shape[0] > _MOST_PADDING * max(len(entries), _SAMPLE_ENTRIES):
            raise BurnishError(
                f"the {len(entries)} entries lie on {count} diagonals, which would be nearly all padding. "
                "Leave the format out."
            )
        return format, as_diagonals(entries)
    height = _HEIGHTS[format]
    vector, lanes = SLABS[0].team(channels, entries.values.itemsize, height)
    return format, as_panels(entries, height, 32 // lanes, _piece_steps(entries, height, cdiv(channels, vector)))


def _piece_steps(entries: Entries, height: int, threads_a_piece: int) -> int:
    """Short enough to fill the card. Where whole panels do that, only the longest are worth partial sums."""
    panels, steps = max(1, cdiv(entries.shape[0], height)), len(entries) // height
    wanted = steps * threads_a_piece // _RESIDENT_THREADS
    if panels * threads_a_piece >= _ENOUGH_THREADS:
        wanted = max(wanted, cdiv(steps, panels))
    return min(max(wanted, _PIECE_STEPS[0]), _PIECE_STEPS[1])


def _costs(entries: Entries, channels: int) -> dict[str, float]:
    """A taller panel reads an index and a row of `x` once for more entries, and pays for its padding."""
    itemsize, sample, used = entries.values.itemsize, _sample(entries), diagonals_in_use(entries)
    gather, index_bytes = channels * itemsize * _GATHERED_BYTE, 2 if (used.abs() < 2**15).all() else 4

    def walk(lengths: Tensor, height: int, index_bytes: int) -> float:
        """Of panels with these numbers of columns."""
        steps, taken = int(lengths.sum()), int((lengths + -lengths % _AHEAD).sum())
        stored = steps * (height * itemsize + index_bytes)
        return stored + taken * (gather + channels * height * _PRODUCT) + len(lengths) * _PIECE_START * gather

    costs = {}
    for name, height in _HEIGHTS.items():
        _, lengths = panel_columns(sample, height)[0].unique_consecutive(return_counts=True)
        costs[name] = walk(lengths, height, index_bytes) * len(entries) / max(1, len(sample))
    if len(used) <= _PIECE_STEPS[1]:  # a row of diagonals is never cut
        costs["diagonals"] = entries.shape[0] * walk(torch.tensor([len(used)]), 1, 0)
    return costs


def _sample(entries: Entries) -> Entries:
    """Evenly spaced runs of rows, which hold whole panels of every height."""
    runs = entries.rows // math.lcm(*_HEIGHTS.values())
    kept = (runs % (len(entries) // _SAMPLE_ENTRIES + 1) == 0).nonzero()[:, 0]
    return Entries(entries.rows[kept], entries.columns[kept], entries.values[kept], entries.shape)

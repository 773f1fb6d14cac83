"""How a planned matrix is stored. Every format is a case of one layout, so one kernel reads them all.

A *panel* is `height` neighbouring rows that share a list of columns. A long panel is cut into several *pieces*, and
any other is one piece. A team of threads walks a piece, one column at each *step*. A *slice* is `width` pieces that
are stored interleaved, so that a warp reads neighbouring addresses at each step.

Where a place has no entry its value is -0.0, which the kernel skips. A stored zero is always +0.0. So an infinity in
`x` reaches exactly the rows that it would in CSR, and no mask is stored.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.ops.spmm.entries import Entries

_WINDOW = 4096  # pieces are sorted within this many, so that neighbours still share lines of `x` and of the output
_BLOCK_SLICES = 4  # a block holds its place on the card until the longest of its warps ends
_IDLE_SHARE = 0.15  # of a block's steps, up to which sorting does not pay for the `places` that it adds


class Layout(NamedTuple):
    values: Tensor
    """[steps, width, height]"""
    offsets: Tensor
    """[steps, width], int16 where that suffices: the column, less `height` times the piece's number. It is [steps, 1]
    for diagonals, which are one slice of all rows."""
    starts: Tensor | None = None
    """[slices + 1]: each slice's first step. None for diagonals."""
    places: Tensor | None = None
    """[pieces]: a piece's panel, or ~n if it gives the n-th partial sum. None if piece n is panel n."""
    joins: Tensor | None = None
    """[panels that were cut, 3]: the panel, its first partial sum, and the one after its last."""


def diagonals_in_use(entries: Entries) -> Tensor:
    """Their offsets, in order."""
    is_used = entries.rows.new_zeros(sum(entries.shape), dtype=torch.bool)
    is_used[entries.columns - entries.rows + entries.shape[0]] = True
    return is_used.nonzero()[:, 0] - entries.shape[0]


def as_diagonals(entries: Entries) -> Layout:
    offsets = diagonals_in_use(entries)
    steps, rows = torch.searchsorted(offsets, entries.columns - entries.rows), entries.shape[0]
    return Layout(_padded(entries.values, steps * rows + entries.rows, len(offsets), rows, 1), offsets.int()[:, None])


def panel_columns(entries: Entries, height: int) -> tuple[Tensor, Tensor, Tensor]:
    """The (panel, column) pairs that are in use, in order, and the number of each entry's pair."""
    if height == 1:
        return entries.rows, entries.columns, _numbers(entries.rows)
    keys, pairs = (entries.rows // height * entries.shape[1] + entries.columns).unique(return_inverse=True)
    return keys // entries.shape[1], keys % entries.shape[1], pairs


def as_panels(entries: Entries, height: int, width: int, piece_steps: int) -> Layout:
    """A panel of over twice `piece_steps` columns is cut into pieces of at most `piece_steps`."""
    panels, columns, pairs = panel_columns(entries, height)
    lengths = panels.bincount(minlength=cdiv(entries.shape[0], height))
    cuts = torch.where(lengths > 2 * piece_steps, (lengths + piece_steps - 1) // piece_steps, 1)
    owners, first_pieces = torch.repeat_interleave(cuts), _firsts(cuts)

    # A panel's columns are dealt to its pieces in turn, so neighbouring threads read neighbouring rows of `x`.
    turns = _numbers(owners) - first_pieces[owners]
    sizes = (lengths[owners] - turns + cuts[owners] - 1) // cuts[owners]
    order, is_sorted = _numbers(owners), _is_uneven(sizes, _BLOCK_SLICES * width)
    if is_sorted:
        is_long = sizes * len(sizes) > 2 * sizes.sum()  # these start first, or the card would wait for them at the end
        windows = (order // _WINDOW).masked_fill(is_long, -1)
        order = (windows * (2 * piece_steps + 1) - sizes).argsort(stable=True)
    starts = F.pad(_longest(sizes[order], width).cumsum(0), (1, 0))

    ranks, ways = _numbers(panels) - _firsts(lengths)[panels], cuts[panels]
    pieces = order.argsort()[first_pieces[panels] + ranks % ways]
    slots, steps = (starts[pieces // width] + ranks // ways) * width + pieces % width, int(starts[-1])
    values = _padded(entries.values, slots[pairs] * height + entries.rows % height, steps, width, height)
    distances = columns - pieces * height
    is_near = bool((distances.abs() < 2**15).all())
    offsets = slots.new_zeros(steps, width, dtype=torch.int16 if is_near else torch.int32)
    offsets.view(-1)[slots] = distances.to(offsets.dtype)

    is_partial, is_cut = cuts[owners] > 1, len(owners) > len(lengths)
    places = torch.where(is_partial, -is_partial.cumsum(0), owners)[order].int() if is_sorted or is_cut else None
    return Layout(values, offsets, starts.int(), places, _joins(cuts) if is_cut else None)


def _joins(cuts: Tensor) -> Tensor:
    panels = (cuts > 1).nonzero()[:, 0]
    ends = cuts[panels].cumsum(0)
    return torch.stack([panels, ends - cuts[panels], ends], dim=1).int()


def _padded(values: Tensor, places: Tensor, *shape: int) -> Tensor:
    out = values.new_zeros(shape).neg_()
    out.view(-1)[places] = values.masked_fill(values == 0, 0.0)
    return out


def _is_uneven(sizes: Tensor, group: int) -> bool:
    longest = _longest(sizes, group).repeat_interleave(group)[: len(sizes)]
    return bool(sizes.sum() < (1 - _IDLE_SHARE) * longest.sum())


def _longest(sizes: Tensor, group: int) -> Tensor:
    return F.pad(sizes, (0, -len(sizes) % group)).view(-1, group).amax(1)


def _firsts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _numbers(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device)

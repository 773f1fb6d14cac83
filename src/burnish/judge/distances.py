"""How far a tensor is from the exact one, gathered by row and by column, in chunks.

Only elements that are finite in both references are measured. Where both have the same NaN or infinity, the tensor
must have it too. But infinity times a number that may underflow is NaN or infinite by luck, so the tensor may confuse
the two about as often as the references do. Where only one of them overflowed, anything goes.

Telling those apart takes five times the memory traffic. So every chunk is first taken to be finite, and only those
whose sums show otherwise are gone through again.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

CHUNK_ELEMENTS = 1 << 24  # bounds the float64 temporaries of a comparison to about 1 GB
_LEAST_SUPPORT = 16  # a line with fewer nonzeros, as after a ReLU, says nothing about the size of its own errors


class _Lines(NamedTuple):
    row_squares: Tensor
    row_largest: Tensor
    column_largest: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> "_Lines":
        return cls(vector_norm(matrix, dim=1).square(), *(vector_norm(matrix, math.inf, dim) for dim in (1, 0)))

    @classmethod
    def joined(cls, chunks: Iterable["_Lines"]) -> "_Lines":
        squares, rows, columns = zip(*chunks, strict=True)
        return cls(torch.cat(squares), torch.cat(rows), torch.stack(columns).amax(0))


class Sizes:
    """The exact values that errors are relative to. None counts as less than `least_size`."""

    def __init__(self, eager: Tensor, exact: Tensor, least_size: float) -> None:
        def measured(true: Tensor) -> tuple[_Lines, Tensor, Tensor]:
            true = true.double()
            return _Lines.of(true), vector_norm(true, 0, dim=1), vector_norm(true, 0, dim=0)

        self.eager, self.exact = eager, exact
        nears, trues, limits = _chunks(eager), _chunks(exact), torch.finfo(eager.dtype)
        found = list(map(measured, trues))
        self.is_finite = [False] * len(found)  # PyTorch has no arithmetic on float8
        if eager.itemsize > 1:
            peaks = (
                torch.maximum(vector_norm(near, math.inf), lines.row_largest.max())
                for near, (lines, *_) in zip(nears, found, strict=True)
            )
            self.is_finite = _are_within(peaks, limits.max)
        for index, (near, true) in enumerate(zip(nears, trues, strict=True)):
            if not self.is_finite[index]:
                found[index] = measured(true.where(near.double().isfinite() & _rounded(true, near).isfinite(), 0))
        chunks, row_supports, column_supports = zip(*found, strict=True)
        lines, tiny = _Lines.joined(chunks), max(limits.tiny, least_size)
        self.norm = max(math.sqrt(lines.row_squares.sum()), tiny, least_size * math.sqrt(eager.numel()))
        self.rows, self.columns = (
            largest.where(support >= _LEAST_SUPPORT, largest.max()).clamp(min=tiny)
            for largest, support in (
                (lines.row_largest, torch.cat(row_supports)),
                (lines.column_largest, torch.stack(column_supports).sum(0)),
            )
        )


class Errors:
    def __init__(self, tensor: Tensor, sizes: Sizes) -> None:
        self.sizes = sizes
        self.misplaced = self.confused = self.disputed = 0
        """Finite or not against both references; NaN for infinity or the reverse; and so between the references."""
        gots, trues = _chunks(tensor), _chunks(sizes.exact)
        found = {at: _Lines.of(gots[at] - trues[at].double()) for at, finite in enumerate(sizes.is_finite) if finite}
        are_finite = _are_within((each.row_largest.max() for each in found.values()), torch.finfo(torch.float64).max)
        found = {at: lines for (at, lines), finite in zip(found.items(), are_finite, strict=True) if finite}
        if others := [at for at in range(len(gots)) if at not in found]:
            nears = _chunks(sizes.eager)
            found |= {at: _Lines.of(self._differences(gots[at], nears[at], trues[at])) for at in others}
        self._lines = _Lines.joined(found[at] for at in range(len(gots)))

    def norm(self, spared_rows: int = 0) -> float:
        """‖error‖ / ‖exact‖, leaving out the error of the worst `spared_rows` rows."""
        squares = self._lines.row_squares
        squares = squares.sort().values[:-spared_rows] if spared_rows else squares
        return math.sqrt(squares.sum()) / self.sizes.norm

    def worst(self) -> float:
        """The largest error relative to the largest value of its row or column, so that small lines count in full."""
        pairs = (self._lines.row_largest, self.sizes.rows), (self._lines.column_largest, self.sizes.columns)
        return max(float((errors / sizes).max()) for errors, sizes in pairs)

    def _differences(self, got: Tensor, near: Tensor, true: Tensor) -> Tensor:
        """Of the measured elements, with zeros elsewhere. The others are counted."""
        got, rounded, near = got.double(), _rounded(true, near), near.double()
        finite = near.isfinite() & rounded.isfinite()
        agreed = (near.isnan() & rounded.isnan()) | (near.isinf() & (near == rounded))
        same = (got.isnan() & near.isnan()) | (got == near)
        self.misplaced += int(((agreed & got.isfinite()) | (finite & ~got.isfinite())).count_nonzero())
        self.confused += int((agreed & ~got.isfinite() & ~same).count_nonzero())
        self.disputed += int((~agreed & ~near.isfinite() & ~rounded.isfinite()).count_nonzero())
        return torch.where(finite, got - true.double(), 0)


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    """Of whole rows. A vector is a column, so that each element is a row."""
    width = next((size for size in reversed(tensor.shape) if size > 1), 1)
    width = width if tensor.numel() > width else 1
    return torch.split(tensor.detach().reshape(-1, width), max(1, CHUNK_ELEMENTS // width))


def _rounded(true: Tensor, like: Tensor) -> Tensor:
    return true.to(like.dtype).double()


def _are_within(peaks: Iterable[Tensor], limit: float) -> list[bool]:
    """NaN is not. This waits for the device once."""
    return (torch.stack(listed) <= limit).tolist() if (listed := list(peaks)) else []

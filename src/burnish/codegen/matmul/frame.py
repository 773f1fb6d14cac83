"""How tensors of any shape line up with a product's [batch, M, N] result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

Run = tuple[tuple[int, int], ...]
"""The (size, stride) pairs that one of the product's axes unfolds into, outermost first."""


def group_dims(shape: Sequence[int], frame: Sequence[int]) -> list[range] | None:
    """The dimensions of `shape` that make up each axis of `frame`, or None if one straddles two axes."""
    groups, start = [], 0
    for size in frame[:-1]:
        stop = next((stop for stop in range(start, len(shape) + 1) if math.prod(shape[start:stop]) == size), None)
        if stop is None:
            return None
        groups.append(range(start, stop))
        start = stop
    return [*groups, range(start, len(shape))] if math.prod(shape[start:]) == frame[-1] else None


@dataclass(frozen=True)
class Access:
    """Where a tensor keeps the element that belongs to (batch, row, column) of the product."""

    batch: Run
    rows: Run
    cols: Run

    @classmethod
    def of(cls, tensor: torch.Tensor, shape: Sequence[int], frame: Sequence[int]) -> "Access":
        """For a tensor that is broadcast to `shape`, which is a reshape of `frame`."""
        own = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        strides = [0] * (len(shape) - len(own)) + own
        groups = group_dims(shape, frame)
        assert groups is not None, f"{shape} does not line up with {frame}"
        return cls(*(_coalesce([(shape[dim], strides[dim]) for dim in group]) for group in groups))

    def transposed(self) -> "Access":
        return Access(self.batch, self.cols, self.rows)

    @property
    def is_whole(self) -> bool:
        """Whether it is broadcast along neither rows nor columns."""
        return bool(self.rows and self.cols)

    @property
    def strides(self) -> tuple[int, ...] | None:
        """One stride an axis, if the tensor is a plain strided [batch, M, N]."""
        runs = (self.batch, self.rows, self.cols)
        return None if any(len(run) > 1 for run in runs) else tuple(run[0][1] if run else 0 for run in runs)

    @property
    def offset(self) -> str:
        """The element's offset, as an expression in `batch`, `rows` and `cols`."""
        terms = [*_terms("batch", self.batch), *_terms("rows", self.rows), *_terms("cols", self.cols)]
        return " + ".join(terms) or "0"


def _coalesce(dims: list[tuple[int, int]]) -> Run:
    run: list[tuple[int, int]] = []
    for size, stride in dims:
        if size > 1 and run and run[-1][1] == size * stride:
            run[-1] = (run[-1][0] * size, stride)
        elif size > 1:
            run.append((size, stride))
    return tuple(run) if any(stride for _, stride in run) else ()


def _terms(index: str, run: Run) -> list[str]:
    terms = []
    for position, (size, stride) in enumerate(run):
        inner = math.prod(size for size, _ in run[position + 1 :])
        term = index + (f" // {inner}" if inner > 1 else "") + (f" % {size}" if position else "")
        if stride:
            terms.append(term if stride == 1 else f"{term} * {stride}")
    return terms

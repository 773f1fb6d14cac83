"""Launches of `pieces.cu`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from torch import Tensor

from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.ops.cuda_source import CudaSource
from burnish.ops.declaration import Kernel
from burnish.ops.gather_scatter.launch import THREADS, aligned, sum_dtype
from burnish.ops.spmm.entries import SIDE_LIMIT
from burnish.ops.spmm.layout import Layout

LIMITS = "sides under 2^30"

_MOST_SUMS = 32  # of a thread, which leaves it registers for the loads that are in flight
_PARTS = len(Layout._fields)
_FILES = files("burnish.ops.gather_scatter") / "packs.cuh", files("burnish.ops.spmm") / "pieces.cu"
_SOURCE = CudaSource("\n".join(each.read_text(encoding="utf-8") for each in _FILES))


@dataclass(frozen=True)
class Slab:
    line_bytes: int
    """Of each row of `x`, that one pass over the matrix reads. With fewer, more rows of `x` fit the L2 cache."""

    @property
    def kernel(self) -> Kernel:
        return Kernel(f"slab-{self.line_bytes}", self._forward, self._backward, declines=_declines)

    def team(self, channels: int, itemsize: int, height: int) -> tuple[int, int]:
        """The channels of a thread, and the threads of a team."""
        vector = math.gcd(channels, 16 // itemsize, _MOST_SUMS // next_power_of_2(height))
        return vector, min(self.line_bytes // (vector * itemsize), 32, next_power_of_2(channels // vector))

    def multiply(self, x: Tensor, rows: int, layout: Layout) -> Tensor:
        (batch, columns, channels), (steps, width, height) = x.shape, layout.values.shape
        vector, lanes = self.team(channels, x.itemsize, height)
        constants: dict[str, Any] = {
            "Real": x.dtype,
            "Sum": sum_dtype(x),
            "Weight": layout.values.dtype,
            "Offset": layout.offsets.dtype,
            "DIAGONALS": layout.starts is None,
            "HEIGHT": height,
            "VECTOR": vector,
            "LANES": lanes,
        }
        panels, joins = cdiv(rows, height), 0 if layout.joins is None else len(layout.joins)
        pieces = panels if layout.places is None else len(layout.places)
        out, partial_count = x.new_empty(batch, rows, channels), pieces - panels + joins
        partials = x.new_empty(batch, partial_count, height, channels, dtype=sum_dtype(x)) if joins else None
        blocks, slabs = cdiv(pieces * lanes, THREADS), cdiv(channels, lanes * vector)
        _SOURCE.launch(
            "multiply_pieces", batch * slabs * blocks, THREADS, aligned(x), columns, channels, out, rows,
            partials, partial_count, *layout[:4], pieces, width, steps, blocks, slabs, **constants,
        )  # fmt: skip
        if joins:
            span = min(32, next_power_of_2(height * channels))
            spans = cdiv(height * channels, span)
            warps = batch * joins * spans
            args = partials, partial_count, layout.joins, joins, out, rows, channels, span, spans, warps
            _SOURCE.launch("join_pieces", cdiv(32 * warps, THREADS), THREADS, *args, **constants)
        return out

    def _forward(self, saves: bool, x: Tensor, rows: int, *layouts: Any) -> list[Tensor]:
        return [self.multiply(x, rows, Layout(*layouts[:_PARTS]))]

    def _backward(
        self, grads: Sequence[Tensor], kept: Sequence[Tensor], x: Tensor, rows: int, *layouts: Any
    ) -> list[Tensor]:
        return [self.multiply(grads[0], x.shape[1], Layout(*layouts[_PARTS:]))]


def _declines(x: Tensor, rows: int, *_: Any) -> str | None:
    return "a side of the matrix or of x reaches 2^30" if max(*x.shape[1:], rows) >= SIDE_LIMIT else None


SLABS = Slab(128), Slab(512)
"""The first, one cache line, is shipped."""

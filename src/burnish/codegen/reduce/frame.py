"""Where a tensor's elements lie among those that are reduced, whatever reshapes stand between them.

The frame is the reduced tensor, flattened in row-major order. A *span* `(low, high)` is the digit
`place // low % (high // low)` of a place in the frame. A *layout* lists the spans, outermost first, that make up a
tensor's own row-major index. In a frame of shape [2, 3, 5] a tensor [2, 1, 5] has the layout ((15, 30), (1, 5)), and
so has every reshape of it.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

Span = tuple[int, int]
Layout = tuple[Span, ...]


@dataclass(frozen=True)
class Frame:
    kept: Layout
    """The spans that tell one row from another."""
    reduced: Layout
    """The spans that run along a row."""

    @classmethod
    def of(cls, shape: Sequence[int], dims: Collection[int]) -> "Frame":
        spans = [(math.prod(shape[dim + 1 :]), math.prod(shape[dim:])) for dim in range(len(shape))]
        kept = joined(span for dim, span in enumerate(spans) if dim not in dims)
        return cls(kept, joined(span for dim, span in enumerate(spans) if dim in dims))

    @property
    def rows(self) -> int:
        return count(self.kept)

    @property
    def cols(self) -> int:
        return count(self.reduced)

    @property
    def full(self) -> Layout:
        return ((1, self.rows * self.cols),)

    def is_reduced(self, span: Span) -> bool:
        return any(low <= span[0] and span[1] <= high for low, high in self.reduced)


def count(layout: Iterable[Span]) -> int:
    return math.prod(high // low for low, high in layout)


def joined(spans: Iterable[Span]) -> Layout:
    """The one way to write a layout: neighbours are merged and empty spans left out."""
    layout: list[Span] = []
    for low, high in spans:
        if layout and layout[-1][0] == high:
            layout[-1] = (low, layout[-1][1])
        elif low != high:
            layout.append((low, high))
    return tuple(layout)


def by_dimension(layout: Layout, shape: Sequence[int]) -> list[Layout] | None:
    """The spans of each dimension, or None if a dimension ends where no span can be cut."""
    left = list(layout)
    dimensions: list[Layout] = []
    for size in reversed(shape):
        spans: Layout = ()
        while (missing := size // count(spans)) > 1:
            low, high = left.pop()
            if missing % (high // low):
                if high // low % missing:
                    return None
                left.append((low * missing, high))
                high = low * missing
            spans = ((low, high), *spans)
        dimensions.append(spans)
    return dimensions[::-1]


def broadcast_from(layout: Layout, shape: Sequence[int], operand: Sequence[int]) -> Layout | None:
    """The layout of an operand that is broadcast to a result with `layout` and `shape`."""
    if math.prod(operand) == math.prod(shape):
        return layout
    if (dimensions := by_dimension(layout, shape)) is None:
        return None
    aligned = zip(dimensions[len(shape) - len(operand) :], operand, strict=True)
    return joined(span for spans, size in aligned if size > 1 for span in spans)


def strides_by_span(layout: Layout, shape: Sequence[int], strides: Sequence[int]) -> dict[Span, int] | None:
    """How far in memory one step of each span leads. Spans are cut only where the tensor is not contiguous."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    if (dimensions := by_dimension(layout, [size for size, _ in runs])) is None:
        return None
    return {
        span: stride * count(spans[index + 1 :])
        for spans, (_, stride) in zip(dimensions, runs, strict=True)
        for index, span in enumerate(spans)
    }

"""Follows attention's indices through views and copies, so that no tensor needs to be rearranged in memory.

There are four indices. `query` counts all rows of the scores, over batches and heads too. `key` counts their columns.
`depth` is what queries and keys are multiplied along, and `width` runs along a value. A view cuts an index into digits,
as a number is cut in a mixed radix.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.fx import Node

from burnish.core.graphs import arguments, has_static_tensors, is_reshape, shape

aten = torch.ops.aten

CAST = torch.ops.prims.convert_element_type.default

Index = Literal["query", "key", "depth", "width"]


@dataclass(frozen=True, order=True)
class Digit:
    """`index // step % size`."""

    index: Index
    step: int
    size: int

    def holds(self, other: "Digit") -> bool:
        return self.index == other.index and self.step <= other.step < self.step * self.size


Dim = tuple[Digit, ...]
"""The digits that one dimension of a tensor counts through, outermost first. A broadcast one has none."""
Layout = tuple[Dim, ...]
Address = tuple[tuple[Digit, int], ...]
"""An offset, as the sum of digits times strides."""


def whole(index: Index, size: int, step: int = 1) -> Dim:
    return (Digit(index, step, size),) if size > 1 else ()


def reshaped(layout: Layout, sizes: Sequence[int]) -> Layout | None:
    """None if a dimension would end in the middle of a digit's range."""
    digits = list(joined(digit for dim in layout for digit in dim))
    dims = []
    for size in sizes:
        dim = []
        while size > 1:
            digit = digits.pop(0)
            if size % digit.size:
                if digit.size % size:
                    return None
                digits.insert(0, Digit(digit.index, digit.step, digit.size // size))
                digit = Digit(digit.index, digit.step * digit.size // size, size)
            dim.append(digit)
            size //= digit.size
        dims.append(tuple(dim))
    return tuple(dims)


def joined(digits: Iterable[Digit]) -> Dim:
    """With neighbours that count on from each other made one."""
    found: list[Digit] = []
    for digit in digits:
        if found and found[-1].index == digit.index and found[-1].step == digit.step * digit.size:
            digit = Digit(digit.index, digit.step, digit.size * found.pop().size)
        found.append(digit)
    return tuple(found)


def is_view(node: Node) -> bool:
    is_known = node.target in (aten.permute.default, aten.expand.default) or is_reshape(node)
    return is_known and has_static_tensors(node)


def is_move(node: Node) -> bool:
    """Whether it only rearranges, repeats or copies its operand."""
    return is_view(node) or (node.target is aten.clone.default and has_static_tensors(node))


def of_operand(node: Node, layout: Layout, operand: Node) -> Layout | None:
    """The layout in which a view or a pointwise op reads an operand."""
    if node.target is aten.permute.default:
        order = _order(node)
        return tuple(layout[order.index(dim)] for dim in range(len(order)))
    return reshaped(layout, shape(operand)) if is_reshape(node) else broadcast(layout, shape(operand))


def of_result(node: Node, layout: Layout) -> Layout | None:
    """The layout of a view or a copy that repeats nothing, from its operand's."""
    if node.target is aten.permute.default:
        return tuple(layout[dim] for dim in _order(node))
    return reshaped(layout, shape(node))


def broadcast(layout: Layout, sizes: Sequence[int]) -> Layout:
    return tuple(dim if size > 1 else () for dim, size in zip(layout[len(layout) - len(sizes) :], sizes, strict=True))


def address(layout: Layout, strides: Sequence[int]) -> Address:
    """In as few digits as the strides allow."""
    terms = []
    for dim, stride in zip(layout, strides, strict=True):
        for digit in reversed(dim if stride else ()):
            terms.append((digit, stride))
            stride *= digit.size
    found: list[tuple[Digit, int]] = []
    for digit, stride in sorted(terms):
        if found and stride == found[-1][1] * found[-1][0].size and len(both := joined([digit, found[-1][0]])) == 1:
            found[-1] = both[0], found[-1][1]
        else:
            found.append((digit, stride))
    return tuple(found)


def cut(index: Index, size: int, digits: Iterable[Digit]) -> Dim | None:
    """The fewest digits of an index, outermost first, of which each of `digits` is a run. None if there are none."""
    ends = {end for digit in digits if digit.index == index for end in (digit.step, digit.step * digit.size)}
    steps = sorted({1, size, *ends}, reverse=True)
    pairs = list(itertools.pairwise(steps))
    if any(outer % inner for outer, inner in pairs):
        return None
    return tuple(Digit(index, inner, outer // inner) for outer, inner in pairs)


def stride_along(offset: Address, axis: Digit) -> int:
    """`axis` must come from a `cut` that knew the address."""
    return sum(stride * axis.step // digit.step for digit, stride in offset if digit.holds(axis))


def _order(permute: Node) -> list[int]:
    dims = arguments(permute)["dims"]
    return [dim % len(dims) for dim in dims]

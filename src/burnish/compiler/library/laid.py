"""Tensors whose dimensions are known by what they count, so that a call can arrange them as its op wants them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from burnish.codegen.attention.digits import Digit, Dim, Index, Layout, broadcast, joined, whole
from burnish.compiler.library.reading import behind, call, has_fixed_shape, layout_behind, require
from burnish.compiler.library.sighting import Call
from burnish.core.graphs import shape

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.bmm.default)


class Laid(NamedTuple):
    """A tensor, and what each of its dimensions counts."""

    node: Node
    layout: Layout

    def behind(self) -> "Laid":
        return Laid(behind(self.node), layout_behind(self.node, self.layout))

    def operand(self, node: Any) -> "Laid":
        """Of a pointwise op."""
        require(has_fixed_shape(node))
        return Laid(node, broadcast(self.layout, shape(node))).behind()

    def digits(self, index: Index) -> tuple[Digit, ...]:
        return joined(sorted((each for dim in self.layout for each in dim if each.index == index), reverse=True))

    def varies_along(self, digit: Digit) -> bool:
        return any(each.holds(digit) for dim in self.layout for each in dim)

    def arranged(self, found: Call, *order: Index) -> str:
        """An expression for it with its indices in this order, each cut into digits."""
        digits = [each for dim in self.layout for each in dim]
        require(all(each.index in order for each in digits))
        places = sorted(range(len(digits)), key=lambda at: (order.index(digits[at].index), -digits[at].step))
        moved = f".reshape({[each.size for each in digits]}).permute({places})"
        return found.name(self.node) + moved * (places != sorted(places))

    def laid_as(self, found: Call, *layout: Dim) -> str:
        """An expression for it with these dimensions."""
        return f"{rearranged(found.name(self.node), self.layout, layout)}.reshape({list(map(size_of, layout))})"


def size_of(dim: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in dim)


def counting(index: Index, sizes: Sequence[int]) -> Layout:
    """Dimensions that count through one index together, in row-major order."""
    return tuple(whole(index, size, math.prod(sizes[at + 1 :])) for at, size in enumerate(sizes))


def rearranged(expression: str, old: Layout, new: Layout) -> str:
    """A tensor's elements in the row-major order of another layout, repeated along the digits that it lacks."""
    digits = [each for dim in (*old, *new) for each in dim]
    own, wanted = ([part for dim in each for digit in dim for part in _parts(digit, digits)] for each in (old, new))
    require(set(own) <= set(wanted))
    if (places := [own.index(each) for each in wanted if each in own]) != sorted(places):
        expression += f".reshape({[each.size for each in own]}).permute({places})"
    if len(own) < len(wanted):
        expression += f".reshape({[each.size if each in own else 1 for each in wanted]})"
        expression += f".expand({[each.size for each in wanted]})"
    return expression


def _parts(digit: Digit, others: Sequence[Digit]) -> list[Digit]:
    """Cut wherever one of the others begins or ends."""
    ends = {end for each in others if each.index == digit.index for end in (each.step, each.step * each.size)}
    pairs = list(itertools.pairwise(sorted(end for end in ends if digit.step <= end <= digit.step * digit.size)))
    require(all(outer % inner == 0 for inner, outer in pairs))
    return [Digit(digit.index, inner, outer // inner) for inner, outer in reversed(pairs)]


def unscaled(scaled: Laid) -> tuple[Laid, float]:
    """Before it was multiplied or divided by numbers, and their product."""
    scale = 1.0
    while scaled.node.target in (aten.mul.Tensor, aten.div.Tensor):
        if not isinstance(number := scaled.node.args[1], int | float):
            break
        require(number and math.isfinite(number))
        scale *= number if scaled.node.target is aten.mul.Tensor else 1 / number
        scaled = scaled.operand(scaled.node.args[0])
    return scaled, scale


def multiplied(product: Laid, inner: Index) -> tuple[Laid, Laid, int]:
    """The operands of a matrix product, and the size of the index that it sums over."""
    left, right = call(product.node, *PRODUCTS)
    require(has_fixed_shape(left) and has_fixed_shape(right))
    *batch, rows, cols = product.layout
    shared = whole(inner, size := shape(left)[-1])
    return Laid(left, (*batch, rows, shared)).behind(), Laid(right, (*batch, shared, cols)).behind(), size


def contracted(total: Laid, inner: Index) -> tuple[Laid, Laid, int]:
    """The same of a matrix product or of a sum of pointwise products."""
    if total.node.target in PRODUCTS:
        return multiplied(total, inner)
    terms, dims, keeps, *_ = call(total.node, aten.sum.dim_IntList)
    require(len(dims or ()) == 1 and has_fixed_shape(terms) and shape(terms))
    dim = dims[0] % len(shape(terms))
    size = shape(terms)[dim]
    summed = Laid(terms, (*total.layout[:dim], whole(inner, size), *total.layout[dim + keeps :])).behind()
    left, right = (summed.operand(each) for each in call(summed.node, aten.mul.Tensor))
    return left, right, size

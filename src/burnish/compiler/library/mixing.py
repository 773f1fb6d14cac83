"""The sum of weighted values in which every attention ends, and what the readers of attention ops have in common."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.fx import Node

from burnish.codegen.attention.digits import Dim, Layout, cut, is_move, of_result, whole
from burnish.compiler.library.laid import PRODUCTS, Laid, contracted, counting, rearranged, size_of
from burnish.compiler.library.reading import MismatchError, is_cast, require
from burnish.compiler.library.sighting import Call
from burnish.core.graphs import has_static_tensors, shape, value

aten = torch.ops.aten


class Mix(NamedTuple):
    """`total[query, width]` is the sum of `weights[query, key] * values[query, key, width]` over the keys."""

    total: Laid
    weights: Laid
    values: Laid
    keys: int

    @property
    def result(self) -> Laid:
        """The total, or what a model that computes in float32 rounds it to at once."""
        node, layout = self.total
        while len(node.users) == 1 and (is_move(user := next(iter(node.users))) or is_cast(user)):
            if value(user).numel() != value(node).numel() or (moved := of_result(user, layout)) is None:
                break
            node, layout = user, moved
            if value(node).itemsize < value(self.total.node).itemsize:
                return Laid(node, layout)
        return self.total

    def query_digits(self, *layouts: Layout) -> Dim:
        """The fewest, outermost first, of which each dimension of these layouts has all or nothing."""
        digits = (digit for layout in layouts for dim in layout for digit in dim)
        if (found := cut("query", size_of(self.total.digits("query")), digits)) is None:
            raise MismatchError
        return found

    def dtype(self, q: Laid, k: Laid, v: Laid, scores: Laid) -> torch.dtype:
        """The narrowest in which an op rounds no operand, and no result, that the model does not."""
        read = [
            min(value(operand.node).dtype, value(product.node).dtype, key=lambda each: each.itemsize)
            for operand, product in ((q, scores), (k, scores), (v, self.total))
        ]
        return functools.reduce(torch.promote_types, read, value(self.result.node).dtype)

    def given_by(self, found: Call, expression: str, *layout: Dim) -> Call:
        return found.gives(self.result.node, rearranged(expression, layout, self.result.layout))


def read_mix(node: Node, read: Callable[[Mix], Call]) -> Call:
    """Either operand of a matrix product may hold the weights."""
    require(node.target in (*PRODUCTS, aten.sum.dim_IntList) and has_static_tensors(node))
    require(value(node).is_floating_point() and shape(node))
    sizes = shape(node)
    for at in range(len(sizes))[: -3 if node.target in PRODUCTS else -2 : -1]:
        queries = counting("query", sizes[:at] + sizes[at + 1 :])
        total = Laid(node, (*queries[:at], whole("width", sizes[at]), *queries[at:]))
        with suppress(MismatchError):
            *sides, keys = contracted(total, "key")
            weights, values = sorted(sides, key=lambda side: bool(side.digits("width")))
            require(values.digits("width") and not weights.digits("width"))
            require(weights.digits("key") == values.digits("key") == whole("key", keys) != ())
            return read(Mix(total, weights, values, keys))
    raise MismatchError

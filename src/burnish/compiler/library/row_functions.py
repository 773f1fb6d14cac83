"""Copies the work between two products as a function of a few rows, which a CPU can run whatever the graph's sizes.

In the copy every tensor is [rows or 1, keys or 1], so views and copies vanish. Layouts prove that no row meets another.
"""

import math
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from burnish.codegen.attention.digits import CAST, Digit, Dim, Layout, broadcast, is_move, of_operand, whole
from burnish.compiler.constants import is_written_number, written_number
from burnish.compiler.library.laid import PRODUCTS, Laid, size_of
from burnish.compiler.library.reading import MismatchError, require
from burnish.compiler.regions import as_source
from burnish.core import source
from burnish.core.graphs import arguments, is_random, shape, value
from burnish.core.tensors import is_static
from burnish.core.torch_api import tree_leaves
from burnish.judge.float64 import Float64

aten = torch.ops.aten

LARGEST_NUMBER = 2.0**32
"""Of those that the work may name, besides a mask's fill. So rows of larger scores reach every clamp."""

_IOTA = torch.ops.prims.iota.default
_FILLS = {aten.full.default: 1, aten.scalar_tensor.default: 0}
"""With the place of the number among the arguments."""
_SORTS = (aten.sort.default, aten.sort.stable, aten.topk.default)
_SUMS = (aten.sum.dim_IntList, aten.mean.dim)
_EXTREMES = (aten.amax.default, aten.amin.default, aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default)
_REORDERINGS = (aten.gather.default, aten.scatter.src, aten.flip.default, torch.ops.prims.rev.default)
_ALONG_ROWS = (*_SORTS, *_SUMS, *_EXTREMES, *_REORDERINGS, aten.cumsum.default)


@dataclass(frozen=True)
class RowFunction:
    """Equal for equal work, so what was learned of one layer holds for the next."""

    source: str
    keys: int
    position: Digit | None
    """The digit of a query's number on which the work depends, as a causal mask does."""

    def __call__(self, scores: Tensor, positions: Tensor) -> Tensor:
        """In float64, of scores [rows, keys] and positions [rows]."""
        with Float64():
            (result,) = source.load(self.source).forward(scores, positions[:, None])
        return result.expand_as(scores)  # type: ignore[no-any-return]


def work_behind(end: Node) -> list[Node]:
    """A matrix product and all that leads from it to `end`, in graph order. No other tensor may join in."""
    found, seen, products = [end], {end}, 0
    for node in found:  # breadth first, which leaves a residual stream at its second product
        products += node.target in PRODUCTS
        require(products <= 1)
        if node.target not in PRODUCTS and not _is_leaf(node):
            require(node.target in (*_ALONG_ROWS, operator.getitem) or is_move(node) or _is_pointwise(node))
            found += [each for each in node.all_input_nodes if each not in seen]
            seen.update(node.all_input_nodes)
    require(products)
    return sorted(found)


def searches(work: list[Node]) -> bool:
    """Whether it sorts, or sums again and again, as it must to find a threshold. A softmax or a norm does neither."""
    return any(node.target in _SORTS for node in work) or sum(node.target in _SUMS for node in work) > 2


def row_function(work: list[Node], layout: Layout, keys: int) -> tuple[RowFunction, Laid]:
    """The function, and the product of which it is one. `layout` is that of the work's last node."""
    require(all(is_static(each) for each in tree_leaves([node.meta.get("val") for node in work])))
    row = whole("key", keys)
    layouts: dict[Node, list[Layout]] = defaultdict(list, {work[-1]: [layout]})
    for node in reversed(work):
        for read in (each for own in layouts[node] for each in _operands(Laid(node, own), row)):
            layouts[read.node] += [read.layout] * (read.layout not in layouts[read.node])
    every = [Laid(node, own) for node in work for own in layouts[node]]
    products = [each for each in every if each.node.target in PRODUCTS]
    counted = {digit for each in every if each.node.target is _IOTA for digit in each.layout[0]} - set(row)
    require(len(products) == 1 and products[0].digits("key") == row)
    require(len(counted) <= 1 and all(digit.index == "query" for digit in counted))

    copy = _Copy(row)
    for each in every:
        copy.add(each)
    text = as_source([copy.scores, copy.positions], list(copy.graph.nodes)[2:], [copy.nodes[every[-1]]], frees=True)
    return RowFunction(text, keys, next(iter(counted), None)), products[0]


def _is_leaf(node: Node) -> bool:
    return node.target is _IOTA or node.target in _FILLS or is_written_number(node)


def _is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return node.target is CAST or (is_tagged and not is_random(node.target))


def _operands(laid: Laid, row: Dim) -> list[Laid]:
    """An op with several results has the layout that they share."""
    node, layout = laid
    if node.target in PRODUCTS or _is_leaf(node):
        return []
    first, *others = node.all_input_nodes
    if node.target is operator.getitem:
        require(first.target in _ALONG_ROWS)
        return [Laid(first, layout)]
    if is_move(node):
        if (moved := of_operand(node, layout, first)) is None:
            raise MismatchError
        return [Laid(first, moved)]
    if node.target not in _ALONG_ROWS:
        return [Laid(each, broadcast(layout, shape(each))) for each in node.all_input_nodes]

    given = arguments(node)
    dims = tree_leaves(given.get("dim", given.get("dims")))
    require(len(dims) == 1 and isinstance(dims[0], int) and shape(first))
    dim = dims[0] % len(shape(first))
    outer, inner = layout[:dim], layout[dim + (len(layout) == len(shape(first))) :]
    require(all(digit.index == "query" for each in (*outer, *inner) for digit in each))
    require(len(layout) < len(shape(first)) or layout[dim] in ((), row))
    operands = [Laid(first, (*outer, row, *inner)), *(Laid(each, layout) for each in others)]
    for operand in operands:
        require(shape(operand.node) == tuple(map(size_of, operand.layout)))
    return operands


class _Copy:
    def __init__(self, row: Dim) -> None:
        self.graph, self._row = Graph(), row
        self.scores, self.positions = self.graph.placeholder("scores"), self.graph.placeholder("positions")
        self.nodes: dict[Laid, Node] = {}

    def add(self, laid: Laid) -> None:
        node = laid.node
        read = {each.node: self.nodes[each] for each in _operands(laid, self._row)}
        if node.target in PRODUCTS:
            copy = self.scores
        elif node.target is _IOTA:
            copy = self._counter(laid)
        elif _is_leaf(node):
            number = node.args[_FILLS[node.target]] if node.target in _FILLS else written_number(node)
            copy = self._call(aten.full.default, [1, 1], _reached(number, node), dtype=value(node).dtype, device="cpu")
        elif is_move(node):
            (copy,) = read.values()
        elif node.target in _ALONG_ROWS:
            copy = self._along_rows(laid, read)
        elif node.target is operator.getitem:
            copy = self._call(node.target, read[node.all_input_nodes[0]], node.args[1])
        else:
            args, kwargs = map_arg((node.args, node.kwargs), read.__getitem__)
            numbers = {name: _reached(each, node) for name, each in kwargs.items()}
            copy = self._call(node.target, *(_reached(each, node) for each in args), **numbers)
        self.nodes[laid] = copy

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        return self.graph.call_function(target, args, kwargs)

    def _counter(self, iota: Laid) -> Node:
        (dim,), given = iota.layout, arguments(iota.node)
        require(len(dim) <= 1)
        counts = self.positions
        if dim in ((), self._row):
            counts = self._call(aten.arange.default, given["length"], device="cpu")
        return self._call(aten.add.Tensor, self._call(aten.mul.Tensor, counts, given["step"]), given["start"])

    def _along_rows(self, laid: Laid, read: dict[Node, Node]) -> Node:
        given = arguments(laid.node)
        for operand in _operands(laid, self._row):
            like = self.scores if operand.digits("key") else self.positions
            read[operand.node] = self._call(aten.expand_as.default, read[operand.node], like)
        for name in given.keys() & {"dim", "dims"}:
            given[name] = 1 if isinstance(given[name], int) else [1]
        given |= {"keepdim": True} if "keepdim" in given else {}
        first, *rest = map_arg(tuple(given.values()), read.__getitem__)
        return self._call(laid.node.target, first, **dict(zip(list(given)[1:], rest, strict=True)))


def _reached(argument: Any, node: Node) -> Any:
    """The lowest number of a type is below all its scores, and must stay below those of the wider type."""
    if not isinstance(argument, int | float) or math.isinf(argument):
        return argument
    if value(node).is_floating_point() and argument == torch.finfo(value(node).dtype).min:
        return torch.finfo(torch.float32).min
    require(abs(argument) <= LARGEST_NUMBER)
    return argument

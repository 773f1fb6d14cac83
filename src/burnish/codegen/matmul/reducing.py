"""Which products end in reductions along N, so that their result need not be stored.

A node of such a region is a *tile*, with an element for each of the product's, or a *row*, with one for each of its
rows. A tile is *late* if it waits for a reduction, as `x - max` does. No kernel holds a late tile, since by then the
product is gone. It may only be picked from, or be the `exp(x - max)` of a sum.
"""

import math
from collections.abc import Container, Sequence

import torch
from torch.fx import Node

from burnish.codegen.matmul.frame import group_dims
from burnish.codegen.pointwise import is_pointwise
from burnish.codegen.reduce.frame import Frame
from burnish.codegen.reduce.ops import Reducer, constant, operand_layouts
from burnish.codegen.surround import fuses_into_readers
from burnish.core.graphs import (
    Product,
    arguments,
    has_static_tensors,
    inputs_of,
    is_convex,
    is_reshape,
    outputs_of,
    shape,
    value,
)
from burnish.judge.inputs import DRAWN_INTEGERS

aten = torch.ops.aten


def with_reductions(products: Sequence[Product], taken: Container[Node] = ()) -> list[Node] | None:
    """The products and all that follows up to rows, in graph order. None if something else reads a tile."""
    if products[0].sizes[2] < DRAWN_INTEGERS:
        return None
    growth = _Growth(products)
    frontier = {user for product in products for user in product.node.users}
    while frontier:
        frontier.remove(node := min(frontier))
        if node not in taken and growth.add(node):
            frontier.update(node.users)
    nodes = _trimmed(sorted(growth.layouts))
    outputs = outputs_of(nodes)
    if not outputs or any(growth.is_tile(node) or not isinstance(value(node), torch.Tensor) for node in outputs):
        return None
    # Outside, a constant would take a launch of its own.
    epilogue = {node for node in nodes if not Product.of(node)}
    constants = [node for node in inputs_of(nodes) if constant(node) is not None and epilogue.issuperset(node.users)]
    return sorted(nodes + constants)


def is_fold(node: Node) -> bool:
    """Whether a node of a region makes a row of a tile."""
    return node.target is aten.gather.default or Reducer.of(node) is not None


def shifted_exp(node: Node) -> tuple[Node, Node] | None:
    """`x` and `shift`, if the node is `exp(x - shift)`."""
    if (node := _origin(node)).target is not aten.exp.default:
        return None
    difference = _origin(node.all_input_nodes[0])
    if difference.target is not aten.sub.Tensor or len(difference.all_input_nodes) != 2:
        return None
    x, shift = difference.all_input_nodes
    return (x, shift) if arguments(difference)["alpha"] == 1 else None


class _Growth:
    """A convex region, to which nodes are added in graph order."""

    def __init__(self, products: Sequence[Product]) -> None:
        self._sizes = batch, m, n = products[0].sizes[:3]
        self._frame = Frame.of((batch * m, n), {1})
        self.layouts = {product.node: self._frame.full for product in products}
        self._waits: dict[Node, set[Node]] = {node: set() for node in self.layouts}
        """The folds that each node depends on."""

    def is_tile(self, node: Node) -> bool:
        return self.layouts.get(node) == self._frame.full

    def add(self, node: Node) -> bool:
        """Whether the node fits, and is now inside."""
        if (reducer := Reducer.of(node)) and reducer.node is node:
            layout, fits = self._frame.kept, self._can_reduce(reducer)
        elif not (is_fold(node) or is_pointwise(node)):
            return False
        elif is_fold(node) or value(node).numel() < math.prod(self._sizes):
            layout, fits = self._frame.kept, self._can_hold_row(node)
        else:
            layout, fits = self._frame.full, self._can_hold_tile(node)
        wanted = operand_layouts(node, layout, self._frame) if fits else None
        if wanted is None or any(self.layouts.get(source, each) != each for source, each in wanted.items()):
            return False
        if not is_convex([*self.layouts, node]):
            return False
        self.layouts[node] = layout
        self._waits[node] = self._waits_of(node) | ({node} if is_fold(node) else set())
        return True

    def _waits_of(self, node: Node) -> set[Node]:
        return {fold for source in node.all_input_nodes for fold in self._waits.get(source, ())}

    def _lines_up(self, node: Node, cols: int) -> bool:
        return group_dims(shape(node), (*self._sizes[:2], cols)) is not None

    def _can_hold_row(self, node: Node) -> bool:
        if node.target is aten.gather.default and (not has_static_tensors(node) or node.args[2] in self.layouts):
            return False
        return self._lines_up(node, 1)

    def _can_hold_tile(self, node: Node) -> bool:
        """What a late tile reads of a tile that is not late passes through a fold, which is a float."""
        early = [source for source in node.all_input_nodes if not self._waits.get(source)]
        if self._waits_of(node) and not all(value(source).is_floating_point() for source in early):
            return False
        return any(map(self.is_tile, node.all_input_nodes)) and self._lines_up(node, self._sizes[2])

    def _can_reduce(self, reducer: Reducer) -> bool:
        statistics = set(reducer.results.values())
        if not statistics <= {"sum", "mean", "max", "min"} or not self.is_tile(reducer.source):
            return False
        if not self._waits[reducer.source]:
            return True
        if not statistics <= {"sum", "mean"} or (found := shifted_exp(reducer.source)) is None:
            return False
        x, shift = found
        if not self.is_tile(x) or self._waits[x] or self.layouts.get(shift) != self._frame.kept:
            return False
        return all(_is_maximum_of(fold, x) for fold in self._waits[shift])


def _is_maximum_of(fold: Node, x: Node) -> bool:
    reducer = Reducer.of(fold)
    return reducer is not None and set(reducer.results.values()) == {"max"} and _origin(reducer.source) is _origin(x)


def _origin(node: Node) -> Node:
    """What the node holds the values of, through reshapes."""
    return _origin(node.all_input_nodes[0]) if is_reshape(node) else node


def _trimmed(nodes: list[Node]) -> list[Node]:
    """Without the last nodes that are free outside, or that Inductor fuses into their readers."""
    for node in reversed(nodes):
        rest = [each for each in nodes if each is not node]
        if not is_pointwise(node) or not set(rest).isdisjoint(node.users):
            continue
        if is_reshape(node) or (fuses_into_readers(node) and len(outputs_of(rest)) <= len(outputs_of(nodes))):
            nodes = rest
    return nodes

"""Which nodes of a graph the template can compute in one kernel."""

from collections.abc import Container, Sequence

import torch
from torch.fx import Graph, Node

from burnish.codegen.pointwise import is_pointwise
from burnish.codegen.pool.window import Pooling
from burnish.codegen.surround import surround
from burnish.codegen.template import Choices
from burnish.core.graphs import is_reshape, shape, value

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def find(graph: Graph, taken: set[Node]) -> list[Choices]:
    """Each pooling with the work around it. It is not offered alone: that work would then cost a pass of its own."""
    places: list[Choices] = []
    for pooling in filter(None, map(Pooling.of, graph.nodes)):
        is_free = taken.isdisjoint(pooling.nodes) and bool(pooling.value.users)
        if is_free and pooling.positions is None and value(pooling.input).dtype in _DTYPES and pooling.taps > 1:
            nodes = _surrounded(pooling, taken)
            taken.update(nodes)
            places.append([nodes])
    return places


def _surrounded(pooling: Pooling, taken: Container[Node]) -> list[Node]:
    def follows(node: Node, nodes: Sequence[Node]) -> bool:
        return is_pointwise(node) and _squeezed(node) == _squeezed(pooling.value) and _keeps_sizes(node)

    def precedes(node: Node) -> bool:
        lines_up = all(user is pooling.node or _squeezed(user) == _squeezed(node) for user in node.users)
        return is_pointwise(node) and lines_up and _keeps_sizes(node)

    return surround(pooling.nodes, follows, precedes, taken)


def _squeezed(node: Node) -> tuple[int, ...]:
    return tuple(size for size in shape(node) if size > 1)


def _keeps_sizes(node: Node) -> bool:
    """False for a reshape that merges or splits dimensions. 1-D pooling is wrapped in those that only add a 1."""
    return not is_reshape(node) or _squeezed(node) == _squeezed(node.all_input_nodes[0])

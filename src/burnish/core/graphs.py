"""Small questions about ATen graphs whose nodes carry fake values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from burnish.core.tensors import is_static
from burnish.core.torch_api import schema_arguments

aten = torch.ops.aten

RESHAPES = frozenset(
    {
        aten.view.default,
        aten._unsafe_view.default,
        aten.reshape.default,
        aten.unsqueeze.default,
        aten.squeeze.default,
        aten.squeeze.dim,
        aten.squeeze.dims,
        aten.alias.default,
    }
)
"""Ops that keep every element in its row-major place."""


def value(node: Node) -> torch.Tensor:
    tensor: torch.Tensor = node.meta["val"]
    return tensor


def shape(node: Node) -> tuple[int, ...]:
    return tuple(value(node).shape)


def has_static_tensors(node: Node) -> bool:
    """Whether the node's result and all its inputs are non-empty tensors of known size, on one device."""
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    tensors = [each for each in values if isinstance(each, torch.Tensor) and is_static(each) and each.numel()]
    return len(tensors) == len(values) and len({tensor.device for tensor in tensors}) == 1


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by the names in its schema, with defaults filled in."""
    schema = schema_arguments(node.target)
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def is_reshape(node: Node) -> bool:
    if node.target is aten.expand.default:  # matmul expands its operands even when they have the full shape
        return has_static_tensors(node) and value(node).numel() == value(node.all_input_nodes[0]).numel()
    return node.target in RESHAPES


def is_random(op: Any) -> bool:
    """Attention and recurrent ops carry the tag whether or not they drop anything, and do not return what they drew."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return is_tagged and not any(word in op.name() for word in ("attention", "rnn"))


def share_views(graph: Graph) -> None:
    """Merge equal views and casts of a tensor. Each linear layer makes its own, which hides a shared input."""
    first: dict[tuple[object, ...], Node] = {}
    for node in list(graph.nodes):
        if is_reshape(node) or node.target in (aten.permute.default, torch.ops.prims.convert_element_type.default):
            twin = first.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if twin is not node and all(user.op != "output" for user in node.users):
                node.replace_all_uses_with(twin)
                graph.erase_node(node)


@dataclass(frozen=True)
class Product:
    """A matrix product in a graph: `alpha * left @ right + beta * bias`, with or without a batch dimension."""

    node: Node
    left: Node
    right: Node
    bias: Node | None = None
    alpha: float = 1
    beta: float = 1

    @classmethod
    def of(cls, node: Node) -> "Product | None":
        plain, biased = (aten.mm.default, aten.bmm.default), (aten.addmm.default, aten.baddbmm.default)
        if node.target not in plain + biased or not has_static_tensors(node) or not value(node).is_floating_point():
            return None
        given = list(arguments(node).values())
        if node.target in plain:
            return cls(node, *given)
        bias, left, right, beta, alpha = given
        return cls(node, left, right, bias if beta else None, alpha, beta)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Batch, M, N and K."""
        *batch, m, n = shape(self.node)
        return batch[0] if batch else 1, m, n, shape(self.left)[-1]

    @property
    def flops(self) -> int:
        batch, m, n, k = self.sizes
        return 2 * batch * m * n * k


def inputs_of(nodes: Sequence[Node]) -> list[Node]:
    """What `nodes` read from the rest of the graph, in order of first use."""
    inside = set(nodes)
    return list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside))


def outputs_of(nodes: Sequence[Node]) -> list[Node]:
    """Those of `nodes` that the rest of the graph reads."""
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def dependents(nodes: Iterable[Node]) -> list[Node]:
    """The other nodes that depend on `nodes` and stand before the last of them, in graph order."""
    inside = set(nodes)
    last = max(inside)
    found: set[Node] = set()
    frontier = list(inside)
    while frontier:
        fresh = [user for user in frontier.pop().users if user < last and user not in inside and user not in found]
        found.update(fresh)
        frontier += fresh
    return sorted(found)


def is_convex(nodes: Sequence[Node]) -> bool:
    """Whether no path leaves `nodes` and comes back, so that one call can stand for all of them."""
    return set(dependents(nodes)).isdisjoint(inputs_of(nodes))

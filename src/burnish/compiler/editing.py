"""Adding nodes to an ATen graph, each with the fake value that Inductor's passes expect."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from burnish.core import torch_api

aten = torch.ops.aten


def add_call(graph: Graph, target: object, *args: object, **kwargs: object) -> Node:
    node = graph.call_function(target, args, kwargs)  # type: ignore[arg-type]
    node.meta["val"] = evaluate(node, {})
    return node


def evaluate(node: Node, overrides: Mapping[Node, torch.Tensor]) -> Any:
    """The node's fake value, from its operands' or from those that stand in for them."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: overrides.get(each, each.meta["val"]))
    with torch_api.fake_mode(torch_api.tree_leaves(args)[0]):
        return node.target(*args, **kwargs)  # type: ignore[operator]


def add_copy_like(node: Node, model: torch.Tensor) -> Node:
    """A dense copy of `node`, with its dimensions in the order of `model`'s strides."""
    order = sorted(range(model.dim()), key=model.stride, reverse=True)
    if order == sorted(order):
        return add_call(node.graph, aten.clone.default, node, memory_format=torch.contiguous_format)
    permuted = add_call(node.graph, aten.permute.default, node, order)
    copy = add_call(node.graph, aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return add_call(node.graph, aten.permute.default, copy, [order.index(dim) for dim in range(len(order))])


def is_view(node: Node) -> bool:
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)

"""Brings numbers that a model wrote as `torch.tensor(0.5)` onto the device of the ops that read them."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from burnish.core import torch_api
from burnish.core.graphs import value

aten = torch.ops.aten


def place_constants(graph: Graph) -> None:
    """PyTorch lets a CPU scalar join a GPU's tensors, but a kernel cannot read it, so it would end the epilogue."""
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        source = node.all_input_nodes[0]
        if source.op != "get_attr" or value(node).dim() or value(node).device.type != "cpu":
            continue
        for user in filter(_is_pointwise_elsewhere, list(node.users)):
            number = torch_api.read_scalar(operator.attrgetter(str(source.target))(graph.owning_module))
            settings: dict[str, Any] = {"dtype": value(node).dtype, "device": value(user).device}
            with graph.inserting_before(user), torch_api.fake_mode(value(user)):
                placed = graph.call_function(aten.full.default, ([], number), settings)
                placed.meta["val"] = torch.full([], number, **settings)
            user.replace_input_with(node, placed)


def _is_pointwise_elsewhere(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and isinstance(node.meta.get("val"), torch.Tensor) and value(node).device.type != "cpu"

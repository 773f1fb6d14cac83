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
        if not is_written_number(node) or value(node).device.type != "cpu":
            continue
        for user in filter(_is_pointwise_elsewhere, list(node.users)):
            with graph.inserting_before(user):
                user.replace_input_with(node, add_number(node, value(user).device))


def is_written_number(node: Node) -> bool:
    """Whether it is a `torch.tensor(0.5)`."""
    is_lifted = node.target is aten.lift_fresh_copy.default and node.all_input_nodes[0].op == "get_attr"
    return is_lifted and not value(node).dim()


def written_number(node: Node) -> Any:
    constant = operator.attrgetter(str(node.all_input_nodes[0].target))(node.graph.owning_module)
    return torch_api.read_scalar(constant)


def add_number(written: Node, device: torch.device) -> Node:
    """A node that makes the same number from its arguments alone."""
    number = written_number(written)
    settings: dict[str, Any] = {"dtype": value(written).dtype, "device": device}
    added = written.graph.call_function(aten.full.default, ([], number), settings)
    with torch_api.fake_mode(value(written)):
        added.meta["val"] = torch.full([], number, **settings)
    return added


def _is_pointwise_elsewhere(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and isinstance(node.meta.get("val"), torch.Tensor) and value(node).device.type != "cpu"

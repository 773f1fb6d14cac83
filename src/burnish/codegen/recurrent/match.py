"""Which nodes of a graph the template can compute."""

import torch
from torch.fx import Graph, Node

from burnish.codegen.template import Choices
from burnish.core.recurrent_ops import OPS
from burnish.core.tensors import is_static

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def find(graph: Graph, taken: set[Node]) -> list[Choices]:
    """Each lifted layer, with the nodes that pick its results."""
    places: list[Choices] = []
    for node in graph.nodes:
        if node.target in OPS.values() and node not in taken and _fits(node):
            nodes = sorted([node, *node.users])
            taken.update(nodes)
            places.append([nodes])
    return places


def _fits(node: Node) -> bool:
    tensors = [each.meta["val"] for each in node.all_input_nodes]
    return (
        any(result.users for result in node.users)
        and all(is_static(tensor) and tensor.numel() for tensor in tensors)
        and len({(tensor.dtype, tensor.device) for tensor in tensors}) == 1
        and tensors[0].dtype in DTYPES
    )

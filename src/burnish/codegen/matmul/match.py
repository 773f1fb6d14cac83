"""Which nodes of a graph the template can compute in one kernel."""

import math
from collections.abc import Container, Sequence

import torch
from torch.fx import Graph, Node

from burnish.codegen.matmul.frame import group_dims
from burnish.codegen.pointwise import is_pointwise
from burnish.codegen.surround import (
    fuses_into_readers,
    stored_bytes,
    swollen_bytes,
    trimmed,
    with_feeders,
    with_followers,
)
from burnish.codegen.template import Choices
from burnish.core.graphs import Product, inputs_of, is_convex, is_reshape, shape, value
from burnish.core.tensors import TensorSpec

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def find(graph: Graph, taken: set[Node]) -> list[Choices]:
    """Each product with its epilogue, and alone in case no kernel wins with the epilogue.

    Later products choose first. An op that joins two products' results thus goes to the later one, which can read
    the earlier result from memory.
    """
    products = [product for product in map(Product.of, graph.nodes) if product and value(product.node).dtype in DTYPES]
    places: list[Choices] = []
    for product in reversed(products):
        if product.node in taken or not product.node.users:
            continue
        siblings = [other for other in products if other.left is product.left and other.node not in taken]
        other = partner(product, siblings, taken)
        group = [other, product] if other else [product]
        nodes = with_epilogue(group, taken)
        taken.update(nodes)
        places.append([nodes, *([each.node] for each in group if len(nodes) > 1)])
    return places[::-1]


def with_epilogue(products: Sequence[Product], taken: Container[Node] = ()) -> list[Node]:
    """The products and the pointwise work that follows them, as a convex region in graph order."""
    frame, core = products[0].sizes[:3], [product.node for product in products]
    nodes = sorted(with_followers(core, lambda node, inside: _fits(node, frame, inside), taken))
    return _with_feeders(trimmed(_cheapest_start(nodes, frame, taken), core), frame, taken)


def partner(product: Product, others: Sequence[Product], taken: Container[Node] = ()) -> Product | None:
    """A product of the same size that shares this one's left operand and meets it in a pointwise op, as in SwiGLU."""
    for other in others:
        if other is product or other.sizes != product.sizes or other.left is not product.left:
            continue
        if value(other.right).stride() == value(product.right).stride() and is_convex([product.node, other.node]):
            nodes = with_epilogue([product, other], taken)
            if _reached(product.node, nodes) & _reached(other.node, nodes):
                return other
    return None


def _fits(node: Node, frame: Sequence[int], nodes: Sequence[Node]) -> bool:
    if not is_pointwise(node) or group_dims(shape(node), frame) is None:
        return False
    # An operand from inside is a tile in registers, so broadcasting may add leading 1s to it and nothing else.
    inside = [shape(source) for source in node.all_input_nodes if source in nodes]
    return is_reshape(node) or all(shape(node)[len(shape(node)) - len(each) :] == each for each in inside)


def _with_feeders(nodes: list[Node], frame: Sequence[int], taken: Container[Node]) -> list[Node]:
    """With the pointwise work that only the epilogue reads, such as an activation's derivative, if it loads less."""
    operands = {source for node in nodes if Product.of(node) for source in node.all_input_nodes}
    size = math.prod(frame)

    def feeds(node: Node) -> bool:
        if node in operands or not is_pointwise(node):
            return False
        is_whole = all(is_reshape(user) or shape(user) == shape(node) for user in node.users)
        return is_whole and value(node).numel() == size and group_dims(shape(node), frame) is not None

    inside = set(with_feeders(nodes, feeds, taken))
    for node in sorted(inside):
        if is_reshape(node) and node.all_input_nodes[0] not in inside:
            inside.remove(node)
    return min(nodes, sorted(inside), key=_loaded_bytes)


def _loaded_bytes(nodes: Sequence[Node]) -> int:
    return sum(TensorSpec.of(value(node)).nbytes for node in inputs_of(nodes))


def _cheapest_start(nodes: list[Node], frame: Sequence[int], taken: Container[Node]) -> list[Node]:
    """Where the last nodes only lead into fused work, as in a norm's backward, those up to the narrowest cut."""

    def seam_bytes(some: list[Node]) -> int:
        whole = _with_feeders(some, frame, taken)
        return stored_bytes(whole) + swollen_bytes(inputs_of(whole), taken)

    needed = [node for node in nodes if Product.of(node) or not fuses_into_readers(node, taken)]
    return min((nodes[:end] for end in range(len(nodes), nodes.index(needed[-1]), -1)), key=seam_bytes)


def _reached(start: Node, nodes: Sequence[Node]) -> set[Node]:
    reached = {start}
    for node in nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached

"""Tells the forward from the backward in a graph that still holds both."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx import Graph, Node

from burnish.core.inductor_api import tangents_of

_BACKWARD = "burnish_backward"


@contextmanager
def told_apart(graph: Graph) -> Iterator[None]:
    """Inside, the backward is what depends on an incoming gradient, and what nothing else needs."""
    found = set(tangents_of(graph))
    work = [node for node in graph.nodes if node.op == "call_function"]
    for node in work:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    for node in reversed(work):
        if found.issuperset(node.users):
            found.add(node)
    for node in found:
        node.meta[_BACKWARD] = True
    try:
        yield
    finally:
        for node in found:
            del node.meta[_BACKWARD]


def is_backward(node: Node) -> bool:
    return _BACKWARD in node.meta


def users_of(node: Node) -> list[Node]:
    """Those in its own half. What the backward reads of attention's forward, it will compute again."""
    return [user for user in node.users if is_backward(node) or not is_backward(user)]

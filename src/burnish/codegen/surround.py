"""Which of the work before and after an op is better done in its kernel."""

from collections.abc import Callable, Container, Iterable, Sequence

import torch
from torch.fx import Node

from burnish.codegen.pointwise import is_pointwise
from burnish.core.graphs import inputs_of, is_convex, is_reshape, outputs_of, value
from burnish.core.tensors import TensorSpec, is_static

aten = torch.ops.aten

LEAST_BYTES = 1 << 20  # less than this moves in the time of a launch, so no kernel gains on another
_REDUCTIONS = (aten.amax, aten.amin, aten.max, aten.min, aten.mean, aten.sum, aten.var, aten.var_mean)


def surround(
    core: Sequence[Node],
    follows: Callable[[Node, Sequence[Node]], bool],
    precedes: Callable[[Node], bool],
    taken: Container[Node],
) -> list[Node]:
    """`core`, the nodes that may follow it, and those before them that nothing else reads: convex, in graph order."""
    nodes = list(core)
    frontier = {user for node in core for user in node.users if user not in core}
    while frontier:
        node = min(frontier)
        frontier.remove(node)
        if node not in taken and follows(node, nodes) and is_convex([*nodes, node]):
            nodes.append(node)
            frontier.update(node.users)
    for node in reversed(nodes[len(core) :]):
        if set(nodes).isdisjoint(node.users) and _is_better_outside(node, nodes):
            nodes.remove(node)
    while fresh := [
        node for node in inputs_of(nodes) if node not in taken and set(nodes).issuperset(node.users) and precedes(node)
    ]:
        nodes += fresh
    return sorted(nodes)


def _is_better_outside(last: Node, nodes: Sequence[Node]) -> bool:
    """A view is free outside. So is an op that Inductor fuses into its readers, which inside might add a store."""
    if is_reshape(last) or last.target is aten.slice.Tensor:
        return True
    fuses = all(is_pointwise(user) or is_reduction(user) for user in last.users)
    return fuses and stored_bytes([node for node in nodes if node is not last]) < stored_bytes(nodes)


def fuses_into_readers(node: Node, taken: Container[Node] = ()) -> bool:
    """Those that are `taken` are in a kernel, which reads from memory."""
    return all(
        user not in taken
        and (fuses_into_readers(user, taken) if is_reshape(user) else is_pointwise(user) or is_reduction(user))
        for user in node.users
    )


def swollen_bytes(inputs: Iterable[Node], taken: Container[Node] = ()) -> int:
    """Of those inputs that Inductor would compute where they are read, from less than their own size.

    A kernel has them stored first, and timing it alone would not show that. A backward is full of them: float32 terms
    that are computed again from a saved tensor of half precision.
    """

    def is_unstored(node: Node) -> bool:
        is_cheap = is_pointwise(node) or node.target is aten.expand.default
        return is_cheap and node not in taken and fuses_into_readers(node)

    def size(node: Node) -> int:
        return TensorSpec.of(value(node)).nbytes if is_static(node.meta.get("val")) else 0

    def is_swollen(node: Node) -> bool:
        seen, frontier = {node}, [node]
        while frontier:
            fresh = set(frontier.pop().all_input_nodes) - seen
            if any(size(each) >= size(node) and not is_unstored(each) for each in fresh):
                return False
            seen |= fresh
            frontier += filter(is_unstored, fresh)
        return True

    return sum(size(node) for node in inputs if size(node) >= LEAST_BYTES and is_unstored(node) and is_swollen(node))


def is_reduction(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _REDUCTIONS and not is_pointwise(node)


def stored_bytes(nodes: Sequence[Node]) -> int:
    return sum(value(node).nbytes for node in outputs_of(nodes))

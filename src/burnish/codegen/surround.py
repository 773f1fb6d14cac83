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
    return with_feeders(trimmed(with_followers(core, follows, taken), core), precedes, taken)


def with_followers(
    core: Sequence[Node], follows: Callable[[Node, Sequence[Node]], bool], taken: Container[Node]
) -> list[Node]:
    """In the order in which they joined."""
    nodes = list(core)
    frontier = {user for node in core for user in node.users if user not in core}
    while frontier:
        node = min(frontier)
        frontier.remove(node)
        if node not in taken and follows(node, nodes) and is_convex([*nodes, node]):
            nodes.append(node)
            frontier.update(node.users)
    return nodes


def trimmed(nodes: Sequence[Node], core: Container[Node]) -> list[Node]:
    """Without the last nodes that are better left outside.

    A view is free there. So is an op that Inductor fuses into its readers, such as the square before a
    normalization's mean, and inside it would add to the bytes stored.
    """
    kept = list(nodes)
    for node in reversed(nodes):
        rest = [each for each in kept if each is not node]
        if node in core or not set(rest).isdisjoint(node.users):
            continue
        is_view = is_reshape(node) or node.target is aten.slice.Tensor
        if is_view or (fuses_into_readers(node) and stored_bytes(rest) < stored_bytes(kept)):
            kept = rest
    return kept


def with_feeders(nodes: Sequence[Node], precedes: Callable[[Node], bool], taken: Container[Node]) -> list[Node]:
    """With the work before them that nothing else reads, in graph order."""
    inside = set(nodes)
    while fresh := [
        node
        for node in inputs_of(sorted(inside))
        if node not in taken and inside.issuperset(node.users) and precedes(node)
    ]:
        inside.update(fresh)
    return sorted(inside)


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

"""Which nodes of a graph the template can compute together."""

from collections.abc import Callable, Container, Sequence

import torch
from torch.fx import Node

from burnish.codegen.pointwise import is_pointwise
from burnish.codegen.reduce.frame import Frame, Layout
from burnish.codegen.reduce.ops import Reducer, constant, is_view, operand_layouts
from burnish.codegen.surround import swollen_bytes
from burnish.core.graphs import has_static_tensors, inputs_of, is_convex, outputs_of, value
from burnish.core.tensors import TensorSpec

_MOST_NODES = 128  # several times a normalization with all its casts; bounds the search along an unrolled loop


class Placement:
    """Nodes with their layouts in one frame, grown outwards from reductions."""

    def __init__(self, reducers: Sequence[Reducer]) -> None:
        self.frame: Frame = reducers[0].frame
        self.layouts: dict[Node, Layout] = {}
        self.reads: dict[Node, dict[Node, Layout]] = {}
        """The layout in which each node reads each of its operands."""
        for reducer in reducers:
            self._add(reducer.nodes, self.frame.kept, lambda *_: True)

    def grow(self, admits: Callable[[Sequence[Node], Layout], bool]) -> None:
        """Add neighbours until none is left that fits and is admitted."""
        size = 0
        while size < len(self.layouts):
            size = len(self.layouts)
            for node, layout in self._neighbours():
                if node not in self.layouts:
                    reducer = Reducer.of(node)
                    self._add(reducer.nodes if reducer else [node], layout, admits)

    def is_storable(self, layout: Layout) -> bool:
        """Whether each element of such a tensor is computed in just one place."""
        return layout in (self.frame.full, self.frame.kept)

    def _neighbours(self) -> list[tuple[Node, Layout]]:
        found = [each for reads in self.reads.values() for each in reads.items()]
        by_size = {self.frame.rows: self.frame.kept, self.frame.rows * self.frame.cols: self.frame.full}
        for user in (user for node, layout in self.layouts.items() if self.is_storable(layout) for user in node.users):
            if Reducer.of(user):
                found.append((user, self.frame.kept))
            elif has_static_tensors(user) and value(user).numel() in by_size:
                found.append((user, by_size[value(user).numel()]))
        return sorted({(node, layout) for node, layout in found if node not in self.layouts})

    def _add(self, nodes: Sequence[Node], layout: Layout, admits: Callable[[Sequence[Node], Layout], bool]) -> None:
        reads = {}
        for node in nodes:
            if (wanted := operand_layouts(node, layout, self.frame)) is None:
                return
            if any(self.layouts.get(source, each) != each for source, each in wanted.items()):
                return
            if any(self.reads[user][node] != layout for user in node.users if user in self.reads):
                return
            reads[node] = wanted
        if admits(nodes, layout):
            self.layouts |= dict.fromkeys(nodes, layout)
            self.reads |= reads


def around(reducer: Reducer, taken: Container[Node] = ()) -> list[Node] | None:
    """The convex region of a reduction in graph order, or None if a region would store what Inductor need not."""
    placement = Placement([reducer])

    def admits(nodes: Sequence[Node], layout: Layout) -> bool:
        node, inside = nodes[0], placement.layouts
        if node in taken or len(inside) >= _MOST_NODES:
            return False
        is_free_outside = constant(node) is not None or (is_view(node) and node.all_input_nodes[0] not in inside)
        if (is_free_outside or not placement.is_storable(layout)) and any(user not in inside for user in node.users):
            return False
        return is_convex([*inside, *nodes])

    placement.grow(admits)
    nodes = _trimmed(placement, taken)
    if swollen_bytes(inputs_of(nodes), taken):
        return None
    for node in outputs_of(nodes):
        spec, layout = TensorSpec.of(value(node)), placement.layouts[node]
        if not placement.is_storable(layout) or spec.distinct_shape != spec.shape or spec.misalignment:
            return None
        if layout == placement.frame.full and _is_only_reduced(node, set(nodes), taken):
            return None
    return nodes


def _trimmed(placement: Placement, taken: Container[Node]) -> list[Node]:
    """Without the last nodes that are better left outside, where they are free or fuse into their readers."""
    following: set[Node] = set()
    for node in sorted(placement.layouts):
        if Reducer.of(node) or not following.isdisjoint(node.all_input_nodes):
            following.add(node)
    inside = set(placement.layouts)
    for node in sorted(inside, reverse=True):
        if Reducer.of(node) or not inside.isdisjoint(node.users):
            continue
        is_full = placement.layouts[node] == placement.frame.full
        if is_view(node) or node not in following or (is_full and _is_only_reduced(node, inside, taken)):
            inside.remove(node)
    return sorted(inside)


def _is_only_reduced(node: Node, inside: Container[Node], taken: Container[Node]) -> bool:
    """Whether all that reads `node` outside ends in reductions, into which Inductor would fuse it."""
    frontier = [user for user in node.users if user not in inside]
    seen = set(frontier)
    while frontier:
        user = frontier.pop()
        if user in taken:
            return False
        if torch.Tag.reduction in getattr(user.target, "tags", ()):
            continue
        if not (is_pointwise(user) or is_view(user)):
            return False
        frontier += [each for each in user.users if each not in seen]
        seen.update(user.users)
    return True

"""Which nodes of a graph the template can compute in one pass."""

import operator
from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from burnish.codegen.pointwise import TRITON_DTYPES, is_pointwise
from burnish.codegen.scan.shift import Index, Shift, is_filler
from burnish.codegen.surround import surround
from burnish.codegen.template import Choices
from burnish.core.graphs import arguments, has_static_tensors, is_reshape, shape, value
from burnish.core.tensors import is_static

aten = torch.ops.aten

_OPS = (
    aten.cumsum.default,
    aten.cumprod.default,
    aten.logcumsumexp.default,
    aten.cummax.default,
    aten.cummin.default,
)


@dataclass(frozen=True)
class Cumulation:
    """A scan in a graph."""

    kind: str
    """The op's name."""
    axis: int
    input: Node
    node: Node
    value: Node
    """The scanned tensor: `node`, or the first of the pair that `cummax` and `cummin` return."""

    @classmethod
    def of(cls, node: Node) -> "Cumulation | None":
        if node.target not in _OPS or not node.users:
            return None
        kind, source, result = str(node.target).split(".")[1], node.all_input_nodes[0], node
        if kind in ("cummax", "cummin"):
            result, *others = node.users
            if others or result.target is not operator.getitem or result.args[1] != 0:
                return None
        if not is_static(source.meta.get("val")) or value(source).numel() < 2:
            return None
        axis = arguments(node)["dim"] % len(shape(source))
        takes = shape(source)[axis] > 1 and _takes_dtypes(kind, value(source).dtype, value(result).dtype)
        return cls(kind, axis, source, node, result) if takes else None

    def lines_up(self, node: Node) -> bool:
        """Whether the node has the scan's shape, but for its length along the axis."""
        ours, theirs = list(shape(self.value)), list(shape(node))
        if len(ours) != len(theirs) or theirs[self.axis] == 1:
            return False
        del ours[self.axis], theirs[self.axis]
        return ours == theirs

    def takes(self, node: Node) -> bool:
        """Whether the node can be computed on a tile of the scan."""
        if not has_static_tensors(node) or value(node).dtype not in TRITON_DTYPES or not self.lines_up(node):
            return False
        if shift := Shift.of(node, self.axis):
            return self.lines_up(shift.source)
        return is_pointwise(node) and (not is_reshape(node) or shape(node) == shape(node.all_input_nodes[0]))

    def downstream(self, nodes: Sequence[Node]) -> dict[Node, Index]:
        """For each of `nodes` that follows the scan in one way only, which element belongs to the scan's `at`."""
        indices = {self.value: Index()}
        for node in sorted(nodes):
            found = {indices[source] for source in node.all_input_nodes if source in indices}
            if len(found) == 1:
                shift = Shift.of(node, self.axis)
                indices[node] = shift.index.inverse.after(found.pop()) if shift else found.pop()
        return indices


def find(graph: Graph, taken: set[Node]) -> list[Choices]:
    """Each scan with the work around it. It is not offered alone: that work would then cost a pass of its own."""
    places: list[Choices] = []
    for scan in filter(None, map(Cumulation.of, graph.nodes)):
        if scan.node not in taken:
            nodes = _surrounded(scan, taken)
            taken.update(nodes)
            places.append([nodes])
    return places


def _surrounded(scan: Cumulation, taken: Container[Node]) -> list[Node]:
    def follows(node: Node, nodes: Sequence[Node]) -> bool:
        may_leave_as_view = node.target is aten.slice.Tensor and len(node.users) > 1
        return scan.takes(node) and not may_leave_as_view and node in scan.downstream([*nodes, node])

    return surround(sorted({scan.node, scan.value}), follows, lambda node: is_filler(node) or scan.takes(node), taken)


def _takes_dtypes(kind: str, source: torch.dtype, result: torch.dtype) -> bool:
    """A `dtype` argument casts before the scan. One that would round is left to Inductor."""
    if source not in TRITON_DTYPES or result not in TRITON_DTYPES:
        return False
    if result.is_floating_point:
        return result in (source, torch.float32)
    return kind == "cumsum" and not source.is_floating_point and result in (torch.int32, torch.int64)

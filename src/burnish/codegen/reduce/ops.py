"""The ATen ops that the template takes, and how each ties the layouts of its operands to that of its result."""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.codegen.pointwise import TRITON_DTYPES, is_pointwise
from burnish.codegen.reduce.frame import Frame, Layout, broadcast_from
from burnish.core.graphs import arguments, has_static_tensors, is_reshape, shape, value
from burnish.core.tensors import is_static
from burnish.judge.inputs import DRAWN_INTEGERS

aten = torch.ops.aten

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# What each op returns, by position. The indices of `max` and `min` are not computed.
_STATISTICS: dict[object, tuple[str, ...]] = {
    aten.sum.default: ("sum",),
    aten.sum.dim_IntList: ("sum",),
    aten.mean.default: ("mean",),
    aten.mean.dim: ("mean",),
    aten.amax.default: ("max",),
    aten.max.default: ("max",),
    aten.max.dim: ("max",),
    aten.amin.default: ("min",),
    aten.min.default: ("min",),
    aten.min.dim: ("min",),
    aten.var.correction: ("var",),
    aten.var_mean.correction: ("var", "centre"),
}


@dataclass(frozen=True)
class Reducer:
    """A reduction in a graph."""

    node: Node
    source: Node
    frame: Frame
    results: dict[Node, str]
    """The statistic that each node holds: the op itself, or the items of its tuple."""
    correction: float

    @classmethod
    def of(cls, node: Node) -> "Reducer | None":
        """The reduction that `node` is, or is an item of."""
        node = node.all_input_nodes[0] if node.target is operator.getitem else node
        if (statistics := _STATISTICS.get(node.target)) is None or len(node.all_input_nodes) > 1:
            return None
        source, given = node.all_input_nodes[0], arguments(node)
        if not is_static(source.meta.get("val")) or value(source).dtype not in DTYPES or value(source).numel() < 2:
            return None
        rank, dims = value(source).dim(), given.get("dim")
        dims = [dims] if isinstance(dims, int) else dims or range(rank)
        frame = Frame.of(shape(source), {dim % rank for dim in dims})
        correction = 1 if given.get("correction", 0) is None else given.get("correction", 0)
        results = _results(node, statistics)
        if not results or frame.cols <= max(1, correction) or any(value(each).dtype not in DTYPES for each in results):
            return None
        return cls(node, source, frame, results, correction)

    @property
    def nodes(self) -> list[Node]:
        return sorted({self.node, *self.results})


def _results(node: Node, statistics: tuple[str, ...]) -> dict[Node, str]:
    if isinstance(node.meta["val"], torch.Tensor):
        return {node: statistics[0]}
    positions = dict(enumerate(statistics))
    found = {user: positions.get(user.args[1]) if user.target is operator.getitem else None for user in node.users}  # type: ignore[arg-type]
    return {} if None in found.values() else {user: str(statistic) for user, statistic in found.items()}


def is_view(node: Node) -> bool:
    return (is_reshape(node) or node.target is aten.expand.default) and has_static_tensors(node)


def constant(node: Node) -> float | None:
    """The number that fills the node, if it is made from one."""
    if node.target not in (aten.scalar_tensor.default, aten.full.default) or not has_static_tensors(node):
        return None
    number = node.args[-1]
    return number if isinstance(number, int | float) and value(node).dtype in TRITON_DTYPES else None


def operand_layouts(node: Node, layout: Layout, frame: Frame) -> dict[Node, Layout] | None:
    """What its operands' layouts must be for `node` to have `layout`, or None if the template cannot compute it so."""
    if reducer := Reducer.of(node):
        if reducer.frame != frame or layout != frame.kept:
            return None
        return {reducer.source: frame.full} if node is reducer.node else {reducer.node: frame.kept}
    if node.target is aten.gather.default:
        return _gathered(node, frame) if layout == frame.kept else None
    if constant(node) is not None:
        return {}
    if not (is_pointwise(node) or (is_view(node) and value(node).dtype in TRITON_DTYPES)):
        return None
    found = {source: broadcast_from(layout, shape(node), shape(source)) for source in node.all_input_nodes}
    known = {source: each for source, each in found.items() if each is not None}
    return known if len(known) == len(found) else None


def _gathered(node: Node, frame: Frame) -> dict[Node, Layout] | None:
    """A gather is taken if it picks one element of each row, as cross-entropy does."""
    source, dim, index, _ = arguments(node).values()
    if not has_static_tensors(node) or value(source).dtype not in DTYPES or not shape(source):
        return None
    dim %= len(shape(source))
    one_of_each = tuple(1 if axis == dim else size for axis, size in enumerate(shape(source)))
    if shape(index) != one_of_each or shape(source)[dim] < DRAWN_INTEGERS or Frame.of(shape(source), {dim}) != frame:
        return None
    return {source: frame.full, index: frame.kept}

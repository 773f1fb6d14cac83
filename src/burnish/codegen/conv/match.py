"""Which nodes after a convolution can be computed while its result is still in registers."""

import math
import operator
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from burnish.codegen.conv.geometry import Geometry
from burnish.codegen.pointwise import is_pointwise
from burnish.codegen.pool.window import Pooling
from burnish.codegen.surround import fuses_into_readers
from burnish.codegen.template import Choices
from burnish.core.graphs import arguments, has_static_tensors, is_convex, is_reshape, outputs_of, shape, value

aten = torch.ops.aten

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MOST_REDUCED_CHANNELS = 256
"""A reduction over channels needs them all in one tile."""

_REDUCTIONS = {
    aten.sum.dim_IntList: "sum",
    aten.mean.dim: "mean",
    aten.amax.default: "max",
    aten.amin.default: "min",
    aten.max.dim: "max",
    aten.min.dim: "min",
    aten.var_mean.correction: "moments",
}
_MOST_MEMBERS = 64


@dataclass(frozen=True)
class Step:
    """Nodes that enter a region together. The first reads `source`."""

    nodes: tuple[Node, ...]
    results: dict[int, Node]
    """The op's result, or those members of its pair that are read."""
    source: Node | None = None


@dataclass(frozen=True)
class Across(Step):
    """A reduction over the channels."""

    kind: str = ""


@dataclass(frozen=True)
class Total(Step):
    """A reduction over all positions and `channels` neighbouring channels. Nothing in the region reads it."""

    kind: str = ""
    channels: int = 1
    over_batch: bool = False
    correction: float = 0


@dataclass(frozen=True)
class Pool(Step):
    kind: str = ""
    window: tuple[int, ...] = ()


@dataclass
class Fusion:
    """A convolution and its steps. A *tile* is a node whose value the kernel holds as [channels or 1, positions]."""

    convolution: Node
    geometry: Geometry
    steps: list[Step] = field(default_factory=list)
    tiles: dict[Node, bool] = field(default_factory=dict)
    """Those that a further step may read, and whether each still has all channels."""

    @classmethod
    def grown(cls, convolution: Node, allowed: Container[Node]) -> "Fusion":
        fusion = cls(convolution, Geometry.of(convolution), tiles={convolution: True})
        frontier = set(convolution.users)
        while frontier:
            frontier.remove(node := min(frontier))
            step = None if node in fusion.nodes() else fusion._step(node)
            if step and all(each in allowed for each in step.nodes) and is_convex([*fusion.nodes(), *step.nodes]):
                fusion._add(step)
                frontier.update(user for each in step.nodes for user in each.users)
        return fusion

    def nodes(self, steps: int | None = None) -> list[Node]:
        return sorted([self.convolution, *(node for step in self.steps[:steps] for node in step.nodes)])

    def _add(self, step: Step) -> None:
        self.steps.append(step)
        if isinstance(step, Pool):
            assert step.source
            self.geometry, self.tiles = self.geometry.pooled(step.window), {step.results[0]: self.tiles[step.source]}
        elif isinstance(step, Across):
            self.tiles[step.results[0]] = False
        elif not isinstance(step, Total):
            self.tiles[step.results[0]] = any(self.tiles.get(each) for each in step.nodes[0].all_input_nodes)

    def _step(self, node: Node) -> Step | None:
        inside = [each for each in node.all_input_nodes if each in self.nodes()]
        if not inside or not all(each in self.tiles for each in inside):
            return None
        if pooling := Pooling.of(node):
            return self._pool(pooling)
        if node.target in _REDUCTIONS:
            return self._reduction(node, inside[0])
        if is_reshape(node) and shape(node) != shape(inside[0]):
            reductions = (self._reduction(user, inside[0], node) for user in node.users if user.target in _REDUCTIONS)
            return next(filter(None, reductions), None)
        widest = max(map(shape, inside), key=math.prod)
        fits = is_pointwise(node) and shape(node) == widest and all(len(shape(each)) == len(widest) for each in inside)
        return Step((node,), {0: node}) if fits else None

    def _pool(self, pooling: Pooling) -> Pool | None:
        axes, window = self.geometry.axes, pooling.window
        is_tiling = pooling.is_uniform and pooling.stride == window and set(pooling.dilation) == {1}
        if not is_tiling or len(window) != len(axes) or axes[0].window or pooling.positions or pooling.divisor:
            return None
        if math.prod(window) > _MOST_MEMBERS or not all(map(lambda axis, size: axis.can_pool(size), axes, window)):
            return None
        has_totals = any(isinstance(step, Total) for step in self.steps)
        if has_totals or not value(pooling.value).is_floating_point():
            return None
        return Pool(tuple(pooling.nodes), {0: pooling.value}, pooling.input, pooling.kind, window)

    def _reduction(self, node: Node, source: Node, view: Node | None = None) -> Step | None:
        kind, given, sizes = _REDUCTIONS[node.target], arguments(node), shape(view or source)  # type: ignore[index]
        results = _results(node)
        if not results or (kind != "moments" and 1 in results) or given["dim"] in (None, [], ()):
            return None
        if not all(value(each).dtype in DTYPES for each in (source, *results.values())):
            return None
        dims = {dim % len(sizes) for dim in ([given["dim"]] if isinstance(given["dim"], int) else given["dim"])}
        nodes, rank = tuple(sorted({view or node, node, *results.values()})), len(self.geometry.axes)
        channels = self.geometry.channels if self.tiles[source] else 1
        if not view and dims == {1} and len(sizes) == rank + 2 and kind != "moments":
            fits = channels <= MOST_REDUCED_CHANNELS and (self.geometry.groups == 1 or self.geometry.is_depthwise)
            return Across(nodes, results, source, kind) if fits and self.tiles[source] else None

        # What is kept must come before what is reduced, but for the batch, which batch norm reduces.
        over_batch = not view and 0 in dims and sizes[0] > 1
        flags = [dim in dims for dim, size in enumerate(sizes) if size > 1][over_batch:]
        count = math.prod(size for dim, size in enumerate(sizes) if dim in dims) // (sizes[0] if over_batch else 1)
        joined, rest = divmod(count, math.prod(shape(source)[-rank:]))
        are_dense = all(value(each).is_contiguous() for each in (*results.values(), *filter(None, [view])))
        if flags != sorted(flags) or rest or channels % max(joined, 1) or not joined or not are_dense:
            return None
        correction = 1 if given.get("correction") is None else given["correction"]
        return Total(nodes, results, source, kind, joined, over_batch, correction)


def find(graph: Graph, taken: set[Node]) -> list[Choices]:
    """Each convolution with the steps that leave the least to store, and then with its pointwise steps alone."""
    places: list[Choices] = []
    for node in reversed(graph.find_nodes(op="call_function", target=aten.convolution.default)):
        if node in taken or not node.users or not has_static_tensors(node) or value(node).dtype not in DTYPES:
            continue
        fusion = Fusion.grown(node, _Except(taken))
        plain = next((index for index, step in enumerate(fusion.steps) if type(step) is not Step), len(fusion.steps))
        lengths = dict.fromkeys(_best_length(fusion, most) for most in (len(fusion.steps), plain))
        places.append([fusion.nodes(length) for length in lengths])
        taken.update(places[-1][0])
    return places[::-1]


def of_region(nodes: Sequence[Node]) -> Fusion:
    convolution = next(node for node in nodes if node.target is aten.convolution.default)
    return Fusion.grown(convolution, set(nodes))


@dataclass(frozen=True)
class _Except:
    nodes: Container[Node]

    def __contains__(self, node: object) -> bool:
        return node not in self.nodes


def _results(node: Node) -> dict[int, Node]:
    if isinstance(node.meta.get("val"), torch.Tensor):
        return {0: node}
    results = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    return results if len(results) == len(node.users) else {}  # type: ignore[return-value]


def _best_length(fusion: Fusion, most: int) -> int:
    """Of equal ones the longest. A pooling's windows may not cover its input, so nothing before it can be stored."""
    totals = {node for step in fusion.steps if isinstance(step, Total) for node in step.results.values()}
    # Left outside, these would take a kernel of their own, which reads and writes about their size.
    unavoidable = {
        node for node in outputs_of(fusion.nodes(most)) if node not in totals and not fuses_into_readers(node)
    }
    moved = {}
    for length in range(most + 1):
        nodes = fusion.nodes(length)
        outputs = set(outputs_of(nodes)) - totals
        pools = [index for index, step in enumerate(fusion.steps[:length]) if isinstance(step, Pool)]
        if not pools or outputs.isdisjoint(fusion.nodes(pools[0])):
            later = unavoidable.difference(nodes)
            moved[length] = sum(value(node).nbytes for node in (*outputs, *later, *later))
    return min(moved, key=lambda length: (moved[length], -length))

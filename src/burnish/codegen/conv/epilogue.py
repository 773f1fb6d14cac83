"""A fusion's steps as lines of Triton.

The lines see a tile's coordinates as `image`, `channel` [BLOCK_C, 1] and `at_d`, `at_h`, `at_w` [1, positions], and
its masks as `real` for channels and `inside` for positions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.codegen import pointwise
from burnish.codegen.conv.match import Across, Fusion, Pool, Step, Total
from burnish.core.graphs import inputs_of, is_reshape, outputs_of, shape, value
from burnish.core.tensors import TensorSpec

NEUTRAL = {"sum": "0.0", "mean": "0.0", "max": 'float("-inf")', "min": 'float("inf")'}
REDUCE = {"sum": "tl.sum", "mean": "tl.sum", "max": "largest", "min": "least"}


@dataclass(frozen=True)
class Gathered:
    """A total, which each tile contributes to and a second kernel finishes."""

    name: str
    step: Total
    channels: int
    """Of the tile that it reduces."""
    count: int
    """Elements behind each result."""
    outputs: dict[int, str]


class Epilogue:
    def __init__(self, fusion: Fusion) -> None:
        nodes = fusion.nodes()
        self.inputs = {node: f"in{index}" for index, node in enumerate(inputs_of(nodes))}
        self.outputs = {node: f"out{index}" for index, node in enumerate(outputs_of(nodes))}
        self.stages: list[list[str]] = [[]]
        """The lines for each member of a cell, from `acc` on, and then those for `pooled` if there is a pooling."""
        self.pool: Pool | None = None
        self.pool_input = ""
        self.totals: list[Gathered] = []
        self.pointers: dict[str, None] = {}
        """The tensors that the lines load and store, in order."""
        self._geometry, self._dtype = fusion.geometry, value(fusion.convolution).dtype
        self._names: dict[Node, str] = {}
        self._has_channels = {fusion.convolution: True}
        self._variables = 0
        self.takes_extremes = any(getattr(step, "kind", "") in ("max", "min") for step in fusion.steps)

        convolution, bias = fusion.convolution, fusion.convolution.args[2]
        added = ""
        if isinstance(bias, Node):
            strides = {"channel": value(bias).stride(0)}
            added = f" + {self._assign(self._load(bias, strides))}"
        self._define(convolution, "acc" + added)
        for step in fusion.steps:
            self._translate(step)

    @property
    def pools_channels(self) -> bool:
        return bool(self.pool and self._has_channels[self.pool.results[0]])

    def _translate(self, step: Step) -> None:
        result = next(iter(step.results.values()))
        if step.source is None:
            sources = result.all_input_nodes
            self._has_channels[result] = any(self._has_channels.get(each) for each in sources)
            names = {each: self._names.get(each) or self._assign(self._side(each, result)) for each in sources}
            self._define(result, pointwise.translate(result, names, self._dtype))
        elif isinstance(step, Across):
            self._has_channels[result] = False
            reduced = (
                f"{REDUCE[step.kind]}(tl.where(real, {self._names[step.source]}, {NEUTRAL[step.kind]}), 0)[None, :]"
            )
            self._define(result, reduced + f" / {self._geometry.channels}" * (step.kind == "mean"))
        elif isinstance(step, Pool):
            self.pool, self.pool_input = step, self._names[step.source]
            self._has_channels[result] = self._has_channels[step.source]
            self.stages.append([])
            self._define(result, "pooled" + f" / {math.prod(step.window)}" * (step.kind == "average"))
        elif isinstance(step, Total):
            self._gather(step, step.source)

    def _gather(self, step: Total, source: Node) -> None:
        has_channels, name = self._has_channels[source], f"parts{len(self.totals)}"
        for view in (node for node in step.nodes if is_reshape(node) and node in self.outputs):
            self._store(view, source, torch.empty(shape(source), device="meta").stride())
        channels = self._geometry.channels if has_channels else 1
        count = value(source).numel() // value(next(iter(step.results.values()))).numel()
        outputs = {index: self.outputs[node] for index, node in step.results.items() if node in self.outputs}
        self.totals.append(Gathered(name, step, channels, count, outputs))
        self.pointers[name] = None
        rows = "channel, real" if has_channels else "tl.zeros([1, 1], tl.int32), True"
        kind = "sum" if step.kind == "mean" else step.kind
        self.stages[-1].append(
            f"gather_{kind}({name}_ptr, {self._names[source]}, inside, image, {rows}, slot, {channels})"
        )

    def _define(self, node: Node, expression: str) -> None:
        self._names[node] = expression if expression.isidentifier() else self._assign(expression)
        if node in self.outputs:
            self._store(node, node, value(node).stride())

    def _assign(self, expression: str) -> str:
        name, self._variables = f"v{self._variables}", self._variables + 1
        self.stages[-1].append(f"{name} = {expression}")
        return name

    def _coordinates(self, tile: Node) -> list[str | None]:
        """Of each of its dimensions. A reduction may have left the channels' at size 1, or dropped it."""
        positions = [f"at_{axis.name}" for axis in self._geometry.axes]
        channel = ["channel" if self._has_channels[tile] else None] * (len(shape(tile)) - len(positions) - 1)
        return ["image", *channel, *positions]

    def _side(self, source: Node, user: Node) -> str:
        spec = TensorSpec.of(value(source))
        steps = [stride if size > 1 else 0 for size, stride in zip(spec.shape, spec.strides, strict=True)]
        pairs = zip(reversed(self._coordinates(user)), reversed(steps), strict=False)
        return self._load(source, {name: stride for name, stride in pairs if name and stride})

    def _load(self, source: Node, strides: dict[str, int]) -> str:
        self.pointers[self.inputs[source]] = None
        if strides.keys() - {"image"} == {"channel"}:
            address = _address(self.inputs[source], {name: strides[name] for name in strides if name == "image"})
            column = f"load_column({address}, {strides['channel']}, first_channel, end_channel)"
            return pointwise.widened(column, value(source).dtype)
        masks = ["real"] * ("channel" in strides) + ["inside"] * any(name.startswith("at_") for name in strides)
        mask = f", {' & '.join(masks)}, 0" if masks else ""
        return pointwise.widened(f"tl.load({_address(self.inputs[source], strides)}{mask})", value(source).dtype)

    def _store(self, output: Node, tile: Node, strides: Sequence[int]) -> None:
        self.pointers[self.outputs[output]] = None
        steps = {name: stride for name, stride in zip(self._coordinates(tile), strides, strict=True) if name}
        mask = "real & inside" if self._has_channels[tile] else "inside"
        rounded = f"{self._names[tile]}.to({pointwise.TRITON_DTYPES[value(output).dtype]})"
        self.stages[-1].append(f"tl.store({_address(self.outputs[output], steps)}, {rounded}, {mask})")


def _address(tensor: str, strides: dict[str, int]) -> str:
    """The positions' terms are summed first, so that the tile's shape arises in one addition."""
    terms = {name: name if stride == 1 else f"{name} * {stride}" for name, stride in strides.items()}
    positions = [term for name, term in terms.items() if name.startswith("at_")]
    parts = [terms.get("image"), f"({' + '.join(positions)})" if positions else None, terms.get("channel")]
    return " + ".join([f"{tensor}_ptr", *filter(None, parts)])

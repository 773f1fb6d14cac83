"""A pooling region as plain data: its axes, and the code that reads its operand and stores its results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.codegen import pointwise
from burnish.codegen.addressing import WIDE_SPAN, offset_terms, strides_in, times
from burnish.codegen.pool.window import Pooling
from burnish.codegen.rendering import Lines
from burnish.core.graphs import inputs_of, is_reshape, outputs_of, shape, value
from burnish.core.tensors import ALIGNMENT_BYTES, TensorSpec


@dataclass(frozen=True)
class Axis:
    """A pooled dimension."""

    name: str
    """`d`, `h` or `w`."""
    dim: int
    size: int
    pooled: int
    """Its size in the result."""
    taps: int
    stride: int
    padding: int
    dilation: int

    def reads(self, output: int) -> range:
        """The input coordinates of an output's window, with those that lie outside the input."""
        start = output * self.stride - self.padding
        return range(start, start + self.taps * self.dilation, self.dilation)

    def counted(self, counts_padding: bool) -> range | None:
        """The coordinates that count towards an average's divisor, or None if every window's do."""
        counted = range(-self.padding, self.size + self.padding) if counts_padding else range(self.size)
        return None if self.reads(0)[0] in counted and self.reads(self.pooled - 1)[-1] in counted else counted


@dataclass(frozen=True)
class Pool:
    """Every tensor is seen as [batch, *axes, channels]. Channels are the dimensions that are innermost in memory."""

    kind: str
    dtype: torch.dtype
    batch: int
    axes: tuple[Axis, ...]
    channels: int
    counts_padding: bool
    divisor: int | None
    vector: int
    """How many neighbours along the last axis one aligned load can fetch from every tensor that the prologue reads."""
    prologue: tuple[str, ...]
    operand: str
    epilogue: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @property
    def identity(self) -> str:
        return pointwise.literal(-math.inf if self.kind == "max" else 0)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def is_wide(self) -> bool:
        """An offset is formed before the padding is taken off it, so it can lie that far past the end."""
        padding = sum(axis.padding for axis in self.axes)
        reaches = (spec.span + padding * max(spec.strides, default=0) for spec in self.inputs + self.outputs)
        return max(reaches) >= WIDE_SPAN


def describe(nodes: Sequence[Node]) -> Pool:
    """The spec of a region that `match.find` found."""
    pooling = next(filter(None, map(Pooling.of, nodes)))
    source, sizes = value(pooling.input), shape(pooling.input)
    dims = range(len(sizes) - len(pooling.window), len(sizes))
    settings = zip(dims, pooling.window, pooling.stride, pooling.padding, pooling.dilation, strict=True)
    kept = [(dim, taps, *rest) for dim, taps, *rest in settings if sizes[dim] > 1 or taps > 1]
    axes = tuple(
        Axis(name, dim, sizes[dim], shape(pooling.value)[dim], *rest)
        for name, (dim, *rest) in zip("dhw"[-len(kept) :], kept, strict=True)
    )
    others = sorted((dim for dim in range(dims.start) if sizes[dim] > 1), key=source.stride().__getitem__, reverse=True)
    channels = [dim for dim in others if 0 < source.stride(dim) < source.stride(axes[-1].dim)]
    groups = {"batch": [dim for dim in others if dim not in channels], "channel": channels}

    before = _Writer(pooling, nodes, sizes, groups, axes, is_prologue=True)
    operand = before.read(pooling.input, sizes)
    after = _Writer(pooling, nodes, shape(pooling.value), groups, axes, is_prologue=False)
    stores = [after.store(f"out{position}", node) for position, node in enumerate(outputs_of(nodes))]
    return Pool(
        kind=pooling.kind,
        dtype=source.dtype,
        batch=math.prod(sizes[dim] for dim in groups["batch"]),
        axes=axes,
        channels=math.prod(sizes[dim] for dim in channels),
        counts_padding=pooling.counts_padding,
        divisor=pooling.divisor,
        vector=math.gcd(axes[-1].size, ALIGNMENT_BYTES // source.itemsize, *before.alignments),
        prologue=tuple(before.lines.text),
        operand=operand,
        epilogue=(*after.lines.text, *stores),
        inputs=tuple(TensorSpec.of(value(node)) for node in inputs_of(nodes)),
        outputs=tuple(TensorSpec.of(value(node)) for node in outputs_of(nodes)),
    )


class _Writer:
    """Writes the lines for nodes that have the shape `frame`, but for dimensions of size 1."""

    def __init__(
        self,
        pooling: Pooling,
        nodes: Sequence[Node],
        frame: Sequence[int],
        groups: dict[str, list[int]],
        axes: Sequence[Axis],
        is_prologue: bool,
    ) -> None:
        self.lines = Lines()
        self.alignments: list[int] = []
        """Numbers that the length of a vector along the last axis must divide."""
        self._pooling, self._frame, self._groups, self._axes = pooling, frame, groups, axes
        self._is_prologue = is_prologue
        self._inputs = {node: f"in{position}" for position, node in enumerate(inputs_of(nodes))}
        self._known = {pooling.value: "pooled"}

    def read(self, node: Node, broadcast: Sequence[int]) -> str:
        """The variable with the node's elements, once it is broadcast to that shape."""
        if node in self._inputs:
            pointer, mask = self._address(self._inputs[node], node, broadcast)
            load = f"tl.load({pointer}, {mask})" if mask else f"tl.load({pointer})"
            return self.lines.let(pointwise.widened(load, value(node).dtype))
        if node not in self._known:
            sources = node.all_input_nodes
            operands = {each: self.read(each, shape(each if is_reshape(node) else node)) for each in sources}
            self._known[node] = self.lines.let(pointwise.translate(node, operands, value(self._pooling.value).dtype))
        return self._known[node]

    def store(self, name: str, node: Node) -> str:
        pointer, _ = self._address(name, node, shape(node))
        pointer += " + 0 * w" * (self._axes[-1].pooled == 1)  # so that it has the tile's shape
        tile = f"{self.read(node, shape(node))}.to({pointwise.TRITON_DTYPES[value(node).dtype]})"
        return f"tl.store({pointer}, {tile}, inside)"

    def _address(self, name: str, node: Node, broadcast: Sequence[int]) -> tuple[str, str]:
        """Pointers and their mask. What is constant over a window has the same load at every tap, and they merge."""
        strides = strides_in(self._frame, value(node), broadcast)
        terms = [
            term
            for index, dims in self._groups.items()
            for term in offset_terms(index, [(self._frame[dim], strides[dim]) for dim in dims])
        ]
        varying = [axis for axis in self._axes if strides[axis.dim]]
        terms += [times(axis.name, strides[axis.dim]) for axis in varying]
        pointer = f"{name}_ptr + ({' + '.join(terms)})" if terms else f"{name}_ptr"
        if varying and self._is_prologue:  # added last, so that it becomes the instruction's immediate offset
            pointer += f" + ({' + '.join(times(axis.name.upper(), strides[axis.dim]) for axis in varying)})"
        if along := strides.pop(self._axes[-1].dim):
            self.alignments += [TensorSpec.of(value(node)).misalignment, *strides] if along == 1 else [1]
        return pointer, "inside" if varying else "live" if terms else ""

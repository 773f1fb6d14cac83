"""A scan region as plain data: its sizes, and the code that reads its operand and stores its results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.codegen import pointwise
from burnish.codegen.addressing import WIDE_SPAN, offset_terms, strides_in, times
from burnish.codegen.rendering import Lines
from burnish.codegen.scan.match import Cumulation
from burnish.codegen.scan.shift import Index, Shift
from burnish.core.graphs import inputs_of, outputs_of, shape, value
from burnish.core.tensors import TensorSpec

_IDENTITIES = {"cumsum": 0, "cumprod": 1, "logcumsumexp": -math.inf, "cummax": -math.inf, "cummin": math.inf}
_LINE_ELEMENTS = 32  # tiles start at multiples of this, so that their stores cover whole 32-byte sectors


@dataclass(frozen=True)
class Scan:
    """Every tensor is seen as [rows, length]. The coordinate `at` is the first output's index along the axis."""

    kind: str
    dtype: torch.dtype
    """Of the running value."""
    rows: int
    extent: range
    """The values of `at` at which anything is read or stored."""
    backwards: bool
    """Whether the scan runs towards lower `at`."""
    is_shifted: bool
    """Whether a flip, a slice or padding is folded in."""
    along: bool
    """Whether a large tensor has its neighbours in memory along the axis."""
    across: bool
    """Whether a large tensor has them in the next row."""
    prologue: tuple[str, ...]
    operand: str
    epilogue: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @property
    def identity(self) -> str:
        return pointwise.literal(_IDENTITIES[self.kind], self.dtype)

    @property
    def is_wide(self) -> bool:
        return max(self.rows * len(self.extent), *(spec.span for spec in self.inputs + self.outputs)) >= WIDE_SPAN


def describe(nodes: Sequence[Node]) -> Scan:
    """The spec of a region that `match.find` found."""
    scan = next(filter(None, map(Cumulation.of, nodes)))
    axis, frame, inputs, outputs = scan.axis, shape(scan.value), inputs_of(nodes), outputs_of(nodes)
    downstream = scan.downstream(nodes)
    own = downstream[outputs[0]].inverse
    indices = {node: downstream[node].after(own) for node in outputs}
    ranges = [index.within(shape(node)[axis]) for node, index in [(scan.value, own), *indices.items()]]
    start = min(each.start for each in ranges) // _LINE_ELEMENTS * _LINE_ELEMENTS

    large = [strides_in(frame, value(node), shape(node)) for node in outputs + inputs if scan.lines_up(node)]
    strided = [strides for strides in large if any(0 < stride < strides[axis] for stride in strides)]
    order = sorted((dim for dim in range(len(frame)) if dim != axis), key=lambda dim: -(strided or large)[0][dim])
    dtype = torch.float32 if value(scan.value).is_floating_point() else value(scan.value).dtype

    before = _Writer(scan, nodes, order)
    operand = before.read(scan.input, own, shape(scan.input))
    if not value(scan.input).is_floating_point():
        operand += f".to({pointwise.TRITON_DTYPES[dtype]})"
    operand = f"tl.where({_inside(own, frame[axis])}, {operand}, {pointwise.literal(_IDENTITIES[scan.kind], dtype)})"
    after = _Writer(scan, nodes, order)
    stores = [after.store(f"out{position}", node, index) for position, (node, index) in enumerate(indices.items())]
    return Scan(
        kind=scan.kind,
        dtype=dtype,
        rows=math.prod(frame) // frame[axis],
        extent=range(start, max(each.stop for each in ranges)),
        backwards=own.sign < 0,
        is_shifted=any(Shift.of(node, axis) for node in nodes),
        along=len(strided) < len(large),
        across=bool(strided),
        prologue=tuple(before.lines.text),
        operand=operand,
        epilogue=(*after.lines.text, *stores),
        inputs=tuple(TensorSpec.of(value(node)) for node in inputs),
        outputs=tuple(TensorSpec.of(value(node)) for node in outputs),
    )


def _inside(index: Index, length: int) -> str:
    valid = index.within(length)
    return f"(at >= {valid.start}) & (at < {valid.stop})"


class _Writer:
    """Writes the lines for nodes' tiles. Outside a node's own length its tile holds anything."""

    def __init__(self, scan: Cumulation, nodes: Sequence[Node], order: Sequence[int]) -> None:
        self.lines = Lines()
        self._scan, self._order = scan, order
        self._inputs = {node: f"in{position}" for position, node in enumerate(inputs_of(nodes))}
        self._precision = value(scan.value).dtype if value(scan.value).is_floating_point() else torch.float32
        self._known: dict[tuple[Node, Index], str] = {}

    def read(self, node: Node, index: Index, broadcast: Sequence[int]) -> str:
        """The variable with the node's elements at `index`, once it is broadcast to that shape."""
        if node is self._scan.value:
            return "scanned"
        if node in self._inputs:
            pointer, mask = self._address(self._inputs[node], node, index, broadcast)
            load = f"tl.load({pointer}, {mask})" if mask else f"tl.load({pointer})"
            return self.lines.let(pointwise.widened(load, value(node).dtype))
        if (node, index) not in self._known:
            self._known[node, index] = self.lines.let(self._compute(node, index))
        return self._known[node, index]

    def store(self, name: str, node: Node, index: Index) -> str:
        pointer, mask = self._address(name, node, index, shape(node))
        tile = self.read(node, index, shape(node))
        return f"tl.store({pointer}, {tile}.to({pointwise.TRITON_DTYPES[value(node).dtype]}), {mask})"

    def _compute(self, node: Node, index: Index) -> str:
        if (shift := Shift.of(node, self._scan.axis)) is None:
            operands = {source: self.read(source, index, shape(node)) for source in node.all_input_nodes}
            return pointwise.translate(node, operands, self._precision)
        index = shift.index.after(index)
        tile = self.read(shift.source, index, shape(shift.source))
        if shift.fill is None:
            return tile
        dtype = value(node).dtype
        fill = pointwise.literal(torch.tensor(shift.fill, device="cpu").to(dtype).item(), dtype)
        return f"tl.where({_inside(index, shape(shift.source)[self._scan.axis])}, {tile}, {fill})"

    def _address(self, name: str, node: Node, index: Index, broadcast: Sequence[int]) -> tuple[str, str]:
        """A tile of pointers and its mask. Neither spans a dimension along which the tensor is constant."""
        axis, strides = self._scan.axis, strides_in(broadcast, value(node), broadcast)
        terms = offset_terms("rows", [(broadcast[dim], strides[dim]) for dim in self._order])
        masks = ["(rows < ROWS)"] if terms else []
        if strides[axis]:
            terms.append(times(str(index), strides[axis]))
            masks.append(_inside(index, broadcast[axis]))
        return " + ".join([f"{name}_ptr", *terms]), " & ".join(masks)

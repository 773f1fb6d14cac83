"""All that the kernels need to know of a region."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.codegen.reduce.frame import Frame, Layout, Span, count, strides_by_span
from burnish.codegen.reduce.match import Placement
from burnish.codegen.reduce.ops import Reducer, constant, is_view
from burnish.codegen.reduce.values import Access, Constant, Load, Pick, Pointwise, Statistic, Term, Value
from burnish.core.graphs import inputs_of, outputs_of, shape, value
from burnish.core.tensors import TensorSpec

_GATHER = torch.ops.aten.gather.default

_Use = tuple[Node, Layout]
"""A tensor in memory, and the layout in which it is read or written."""


@dataclass(frozen=True)
class Reduction:
    """`rows` independent rows of `cols` elements, both numbered in the order in which `main` lies in memory."""

    rows: int
    cols: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    loads: tuple[Access, ...]
    stores: tuple[tuple[Access, Value], ...]
    main: Access
    """The largest tensor."""
    precision: torch.dtype

    @property
    def run(self) -> int:
        """How many elements of a row follow each other in memory before an element of another row comes."""
        next_row = min((term.stride for term in self.main.row), default=math.inf)
        return math.prod(term.size for term in self.main.col if term.stride < next_row)

    @property
    def is_strided(self) -> bool:
        return self.run == 1 and self.rows > 1

    @property
    def streamed_bytes(self) -> int:
        """What one pass reads for each element."""
        return sum(load.dtype.itemsize for load in self.loads if load.is_full) or self.main.dtype.itemsize


def describe(nodes: Sequence[Node]) -> Reduction | None:
    """None if two tensors cut the frame at places that do not nest, as strided [4, 6] and [6, 4] would."""
    inside, inputs, outputs = set(nodes), inputs_of(nodes), outputs_of(nodes)
    placement = Placement([reducer for node in nodes if (reducer := Reducer.of(node)) and reducer.node is node])
    placement.grow(lambda joining, _: joining[0] in inside)
    reads = [use for node in nodes for use in placement.reads[node].items() if use[0] not in inside]
    writes = [(node, placement.layouts[node]) for node in outputs]
    names = {node: f"in{index}" for index, node in enumerate(inputs)}
    names |= {node: f"out{index}" for index, node in enumerate(outputs)}
    main = max(reads + writes, key=lambda use: TensorSpec.of(value(use[0])).nbytes)
    picks = any(node.target is _GATHER for node in nodes)
    if (accesses := _accesses(reads + writes, names, main, placement.frame, picks)) is None:
        return None
    loads = {use: Load((), accesses[use]) for use in reads}
    values: dict[Node, Value] = {}
    for node in nodes:
        operands = [loads.get(use) or values[use[0]] for use in placement.reads[node].items()]
        values[node] = _value(node, tuple(operands))
    results = [accesses[use] for use in (*writes, main)]
    floats = [each.dtype for each in results if each.dtype.is_floating_point]
    return Reduction(
        placement.frame.rows,
        placement.frame.cols,
        tuple(TensorSpec.of(value(node)) for node in inputs),
        tuple(TensorSpec.of(value(node)) for node in outputs),
        tuple(load.access for load in loads.values()),
        tuple((accesses[use], values[use[0]]) for use in writes),
        accesses[main],
        max(floats, key=lambda dtype: dtype.itemsize, default=torch.float32),
    )


def _value(node: Node, operands: tuple[Value, ...]) -> Value:
    if reducer := Reducer.of(node):  # a tuple stands for its source, so that its items find it
        is_tuple = node not in reducer.results
        return operands[0] if is_tuple else Statistic(operands, reducer.results[node], reducer.correction)
    if (number := constant(node)) is not None:
        return Constant((), number, value(node).dtype)
    if node.target is _GATHER:
        return Pick(operands)
    return operands[0] if is_view(node) else Pointwise(operands, node)


def _accesses(
    uses: Sequence[_Use], names: Mapping[Node, str], main: _Use, frame: Frame, keep_col_order: bool
) -> dict[_Use, Access] | None:
    """Cuts the frame wherever any tensor does, and orders the pieces as `main` has them in memory."""
    strides = {}
    for node, layout in uses:
        if (found := strides_by_span(layout, shape(node), value(node).stride())) is None:
            return None
        strides[node, layout] = found
    cuts = sorted({cut for spans in (frame.kept, frame.reduced, *strides.values()) for span in spans for cut in span})
    pieces = list(itertools.pairwise(cuts))
    if any(high % low for low, high in pieces):
        return None
    in_memory = sorted(pieces, key=lambda piece: _stride(piece, strides[main]) or math.inf)
    kept = [piece for piece in in_memory if not frame.is_reduced(piece)]
    reduced = [piece for piece in (pieces if keep_col_order else in_memory) if frame.is_reduced(piece)]
    return {
        (node, layout): Access(
            names[node],
            value(node).dtype,
            _terms(kept, each),
            _terms(reduced, each),
            layout == frame.full and all(each.values()),
        )
        for (node, layout), each in strides.items()
    }


def _stride(piece: Span, strides: Mapping[Span, int]) -> int:
    within = (stride * (piece[0] // low) for (low, high), stride in strides.items() if low <= piece[0] < high)
    return next(within, 0)


def _terms(pieces: Sequence[Span], strides: Mapping[Span, int]) -> tuple[Term, ...]:
    """The offset of an index whose digits are `pieces`, innermost first."""
    terms: list[Term] = []
    for index, piece in enumerate(pieces):
        size, stride = count([piece]), _stride(piece, strides)
        if terms and terms[-1].size * terms[-1].stride == stride:
            terms[-1] = Term(terms[-1].divisor, terms[-1].size * size, terms[-1].stride)
        else:
            terms.append(Term(count(pieces[:index]), size, stride))
    return tuple(term for term in reversed(terms) if term.stride)

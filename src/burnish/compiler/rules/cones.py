"""The part of a graph that one search works on: a root, and the ops upstream that only it needs."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.compiler.rules.algebra import RISING, SCALINGS, SUMS
from burnish.compiler.rules.ops import Input
from burnish.compiler.rules.reading import AVERAGE_POOLS, MEANS, SLICES, Reading, is_extreme
from burnish.compiler.rules.terms import Term, make, subterms
from burnish.core.graphs import is_reshape, outputs_of, shape, value

aten = torch.ops.aten

_MOST_NODES = 64
_PRODUCTS = frozenset({aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default})
_AFFINE = SUMS | SCALINGS | {aten.permute.default, aten.clone.default}
_LINEAR = _AFFINE | _PRODUCTS | MEANS | AVERAGE_POOLS | SLICES | {aten.convolution.default}


@dataclass(frozen=True)
class Rule:
    """Where a search starts. It names the candidates that come of it."""

    name: str
    starts_at: Callable[[Node], bool]
    reaches: frozenset[object] | None
    """The ops that its steps may pass, besides reshapes. None stands for all."""


RULES = (
    Rule("reduce_through_linear", lambda node: node.target in MEANS or node.target in AVERAGE_POOLS, _LINEAR),
    Rule("slice_early", lambda node: node.target in SLICES, None),
    Rule("max_before_monotone", is_extreme, _AFFINE | RISING),
    Rule("reorder_chain", lambda node: node.target in _PRODUCTS, _AFFINE | _PRODUCTS | {aten.where.self}),
    Rule("convolution_as_product", lambda node: node.target is aten.convolution.default, frozenset()),
)


class Cone:
    """Inputs are numbered in the order of use, so equal layers give the same term and are searched once."""

    def __init__(self, root: Node, rule: Rule, read: Callable[[Node], Reading | None]) -> None:
        self.root = root
        self.terms: dict[Node, Term] = {}
        self._readings: dict[Node, Reading] = {}
        inside, waiting = set[Node](), {root}
        while waiting and len(inside) < _MOST_NODES:
            node = max(waiting)  # so all its users have been decided
            waiting.remove(node)
            is_reached = rule.reaches is None or node.target in rule.reaches or is_reshape(node)
            # A value that something else reads has to be computed in full anyway.
            if (node is root or (is_reached and inside.issuperset(node.users))) and (reading := read(node)):
                self._readings[node] = reading
                inside |= {node, *reading.private}
                waiting |= set(reading.operands)
        self._inputs = 0
        self.term = self._term(root)
        self.operands = tuple(self.terms[node] for node in self._readings[root].operands)

    def _term(self, node: Node) -> Term:
        if node not in self.terms:
            if reading := self._readings.get(node):
                self.terms[node] = reading.build(*map(self._term, reading.operands))
            else:
                channels_last = len(shape(node)) > 2 and _has_channels_last(value(node))
                self.terms[node] = make(Input(self._inputs, channels_last), (), shape(node), value(node).dtype)
                self._inputs += 1
        return self.terms[node]

    def replaced_by(self, results: Sequence[Term]) -> list[Node]:
        """The nodes of the cone, in graph order, less those whose values all the results use as they are."""
        used = [subterms([result]) for result in results]
        # The judge draws each input of a region apart, so two nodes with one value cannot both be inputs.
        counts = Counter(self.terms.values())
        nodes, border = self._above(lambda term: counts[term] == 1 and all(term in each for each in used))
        reads_past_border = any(isinstance(term.op, Input) for term in subterms(results, border))
        if reads_past_border or outputs_of(nodes) != [self.root]:
            nodes, _ = self._above(lambda _: False)
        return nodes

    def _above(self, is_border: Callable[[Term], bool]) -> tuple[list[Node], set[Term]]:
        nodes, border, waiting = set[Node](), set[Term](), [self.root]
        while waiting:
            node = waiting.pop()
            if node not in self._readings or (node is not self.root and is_border(self.terms[node])):
                border.add(self.terms[node])
            elif node not in nodes:
                nodes |= {node, *self._readings[node].private}
                waiting += self._readings[node].operands
        return sorted(nodes), border


def _has_channels_last(tensor: torch.Tensor) -> bool:
    expected = 1
    for dim in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.shape[dim] > 1 and tensor.stride(dim) != expected:
            return False
        expected *= tensor.shape[dim]
    return True

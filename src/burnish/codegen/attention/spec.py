"""A region as the kernels see it: heads, each with its own keys and values and the rows that attend to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from burnish.codegen.attention import digits
from burnish.codegen.attention.bounds import bound_over_keys
from burnish.codegen.attention.digits import Address, Dim
from burnish.codegen.attention.masks import Band, Mask, band_of, separate
from burnish.codegen.attention.match import Match, match
from burnish.codegen.attention.operands import Operand
from burnish.codegen.attention.terms import Term, is_zero
from burnish.codegen.sizes import cdiv
from burnish.core.graphs import inputs_of, value
from burnish.core.tensors import TensorSpec


@dataclass(frozen=True)
class Statistics:
    """What the forward leaves for the backward, a number or two for each row. A weight is `exp(score - shift) / total`.

    A fused op has the logsumexp as its shift, and no total. That is too coarse for a row at the dtype's minimum.
    """

    shift: Operand
    total: Operand | None = None

    @property
    def operands(self) -> dict[str, Operand]:
        return {"shift": self.shift} | ({"total": self.total} if self.total else {})


@dataclass(frozen=True)
class Attention:
    match: Match
    inputs: tuple[Node, ...]
    head_axes: Dim
    """The digits of the query index that lead to other keys or values. Heads that share a bias are neighbours."""
    row_axes: Dim
    """The others: positions, and the query heads of a group. Those that the mask depends on come first."""
    mask: Mask | None
    """If blocks can be skipped."""
    band: Band | None
    """If the mask is one. Any other is summarized at each call."""
    tf32: bool
    statistics: Statistics | None = None
    """In training."""

    @property
    def heads(self) -> int:
        return math.prod(axis.size for axis in self.head_axes)

    @property
    def rows(self) -> int:
        return math.prod(axis.size for axis in self.row_axes)

    @property
    def keys(self) -> int:
        return self.match.sizes[2]

    @property
    def depth(self) -> int:
        return self.match.sizes[3]

    @property
    def width(self) -> int:
        return self.match.sizes[4]

    @property
    def dtype(self) -> torch.dtype:
        return self.match.dtype

    @property
    def tile_loads(self) -> list[Term]:
        """Those that vary along both sides of a tile, as a bias does."""
        return [each for each in self.match.score.leaves("load") if each.varies_by_key and axes_of(each, self.row_axes)]

    @property
    def rows_alike(self) -> int:
        """How many rows in a run have the same mask."""
        masked = axes_of(self.mask.level, self.row_axes) if self.mask else ()
        return self.rows // math.prod(axis.size for axis in masked)

    @property
    def needs_maximum(self) -> bool:
        """Whether each row's largest score is a result, so that no other shift will do."""
        return bool(self.statistics and self.statistics.total)

    def blocks_seen(self, block_m: int, block_n: int) -> list[int]:
        """By each tile of rows, under a band."""
        assert self.band
        counts = []
        for start in range(0, self.rows, block_m):
            ends = start, min(start + block_m, self.rows) - 1
            first, last = (self.band.seen(row // self.rows_alike, self.keys) for row in ends)
            counts.append(max(0, cdiv(last.stop, block_n) - first.start // block_n))
        return counts

    def permitting(self, tf32: bool) -> "Attention":
        return replace(self, tf32=tf32 and self.dtype is torch.float32)

    def tensor(self, node: Node | None) -> str:
        assert node is not None
        return f"in{self.inputs.index(node)}"

    @staticmethod
    def spec(node: Node | None) -> TensorSpec:
        assert node is not None
        return TensorSpec.of(value(node))


def describe(nodes: Sequence[Node], tf32: bool = False) -> Attention | None:
    inside, inputs = set(nodes), inputs_of(nodes)
    found = next(filter(None, (match(node, inside.__contains__) for node in reversed(nodes))), None)
    if found is None:
        return None
    read = [each.node for each in (found.query, found.key, found.value)]
    if not set(inputs).issuperset([*read, *(each.tensor for each in found.score.leaves("load"))]):
        return None
    return arrange(found, inputs, tf32)


def arrange(
    found: Match, inputs: Sequence[Node] = (), tf32: bool = False, others: Sequence[Address] = ()
) -> Attention | None:
    """None if its tensors cut the queries in ways that do not nest, such as keys in pairs and values in threes.

    `others` are further addresses that the kernels will need.
    """
    batch, rows, keys, _, _ = found.sizes
    addresses = [each.address for each in (found.query, found.key, found.value, found.result)]
    addresses += [part.address for part in found.score.parts] + list(others)
    known = [*digits.whole("query", rows), *(digit for address in addresses for digit, _ in address)]
    if (axes := digits.cut("query", batch * rows, known)) is None:
        return None
    head_axes = along(found.key.address + found.value.address, axes)
    row_axes = tuple(axis for axis in axes if axis not in head_axes)
    attention = Attention(found, tuple(inputs), head_axes, row_axes, None, None, False).permitting(tf32)
    biased = along(tuple(term for each in attention.tile_loads for term in each.address), head_axes)
    attention = replace(attention, head_axes=_led_by(biased, head_axes))

    def is_cheap(term: Term) -> bool:
        """A tensor that differs from head to head is a bias, and summarizing it would cost as much as applying it."""
        return not any(along(each.address, axes[-2:-1]) for each in term.leaves("load"))

    mask = separate(found.score, is_cheap)
    if is_zero(mask.level) or (mask.is_added and bound_over_keys(mask.rest, lambda leaf: leaf) is None):
        return attention
    masked = axes_of(mask.level, row_axes)
    band = band_of(mask.level, keys)
    if band and band.position and digits.joined(masked) != (band.position,):
        band = None
    return replace(attention, row_axes=_led_by(masked, row_axes), mask=mask, band=band)


def axes_of(term: Term, axes: Dim) -> Dim:
    """Those along which the term varies."""
    return along(tuple(each for part in term.parts for each in part.address), axes)


def _led_by(first: Dim, axes: Dim) -> Dim:
    return (*first, *(axis for axis in axes if axis not in first))


def along(address: Address, axes: Dim) -> Dim:
    return tuple(axis for axis in axes if any(digit.holds(axis) for digit, _ in address))

"""Ops that only move elements along the scanned axis: flips, slices, and padding with a constant."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.core.graphs import arguments, has_static_tensors, shape, value

aten, prims = torch.ops.aten, torch.ops.prims


@dataclass(frozen=True)
class Index:
    """The map from `at` to `sign * at + offset`."""

    sign: int = 1
    offset: int = 0

    def after(self, first: "Index") -> "Index":
        return Index(self.sign * first.sign, self.sign * first.offset + self.offset)

    @property
    def inverse(self) -> "Index":
        return Index(self.sign, -self.sign * self.offset)

    def within(self, length: int) -> range:
        """The values of `at` that land in an axis of this length."""
        start = -self.offset if self.sign > 0 else self.offset - length + 1
        return range(start, start + length)

    def __str__(self) -> str:
        if self.sign < 0:
            return f"({self.offset} - at)"
        return f"(at {'+' if self.offset > 0 else '-'} {abs(self.offset)})" if self.offset else "at"


@dataclass(frozen=True)
class Shift:
    """Element `at` of the result is element `index(at)` of `source`, or `fill` where there is none."""

    source: Node
    index: Index
    fill: float | None = None

    @classmethod
    def of(cls, node: Node, axis: int) -> "Shift | None":
        ops = (prims.rev.default, aten.slice.Tensor, aten.constant_pad_nd.default, aten.cat.default)
        if node.target not in ops or not has_static_tensors(node):
            return None
        given, source, rank = arguments(node), node.all_input_nodes[0], len(shape(node))
        if node.target is prims.rev.default:
            flips = [dim % rank for dim in given["dims"]] == [axis]
            return cls(source, Index(-1, shape(node)[axis] - 1)) if flips else None
        if node.target is aten.constant_pad_nd.default:
            pads, position = [*given["pad"], *[0] * 2 * rank], 2 * (rank - 1 - axis)
            elsewhere = any(pads[:position]) or any(pads[position + 2 :])
            return None if elsewhere else cls(source, Index(1, -pads[position]), given["value"])
        if given["dim"] % rank != axis:
            return None
        if node.target is aten.cat.default:
            return cls._of_pieces(node, given["tensors"], axis)
        start, _, step = slice(given["start"], given["end"], given["step"]).indices(shape(source)[axis])
        return cls(source, Index(1, start)) if step == 1 else None

    @classmethod
    def _of_pieces(cls, node: Node, pieces: list[Node], axis: int) -> "Shift | None":
        sources = [piece for piece in pieces if not is_filler(piece)]
        fills = {arguments(piece)["fill_value"] for piece in pieces if is_filler(piece)}
        if len(sources) != 1 or len(fills) != 1 or any(value(piece).dtype != value(node).dtype for piece in pieces):
            return None
        before = sum(shape(piece)[axis] for piece in pieces[: pieces.index(sources[0])])
        return cls(sources[0], Index(1, -before), fills.pop())


def is_filler(node: Node) -> bool:
    """Whether it is a constant that one `cat` reads and nothing else, so that a region with the `cat` holds it too."""
    return node.target is aten.full.default and [user.target for user in node.users] == [aten.cat.default]

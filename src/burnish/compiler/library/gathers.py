"""Keys or values that were gathered by a list for each query, with `index`, `gather` or `embedding`."""

from typing import NamedTuple

import torch
from torch.fx import Node

from burnish.codegen.attention.digits import Dim, Index, Layout, whole
from burnish.compiler.library.laid import Laid, size_of
from burnish.compiler.library.reading import columns, has_fixed_shape, require
from burnish.compiler.library.sighting import Call
from burnish.core.graphs import arguments, shape, value

aten = torch.ops.aten

_GATHERS = (aten.gather.default, aten.index.Tensor, aten.embedding.default)


class Gathered(NamedTuple):
    table: Laid
    """Its `key` counts all tokens."""
    lists: Laid
    """Its `key` counts the places in a list."""
    tokens: int
    channels: Dim
    part: range
    """Of the channels, where keys and values are cut from one gathered tensor."""

    def laid_as(self, found: Call, batch: Dim, heads: Dim) -> str:
        """An expression for the table as [batch, tokens, heads, channels]."""
        table = self.table.laid_as(found, batch, whole("key", self.tokens), heads, self.channels)
        return table + f"[..., {self.part.start}:{self.part.stop}]" * (len(self.part) < size_of(self.channels))


def gathered(picked: Laid, channel: Index) -> Gathered:
    channels = picked.digits(channel)
    part = range(size_of(channels))
    if picked.node.target not in _GATHERS:
        source, part = columns(picked.node)
        require(picked.layout[-1] == channels and part.step == 1)
        channels = whole(channel, shape(source)[-1])
        picked = Laid(source, (*picked.layout[:-1], channels)).behind()

    require(picked.node.target in _GATHERS and all(map(has_fixed_shape, picked.node.all_input_nodes)))
    table = picked.node.all_input_nodes[0]
    lists, dim, layout = (_by_gather if picked.node.target is aten.gather.default else _by_index)(picked)
    tokens, others = shape(table)[dim], (*layout[:dim], *layout[dim + 1 :])
    require(all(digit.index != "key" for each in others for digit in each))
    layout = (*layout[:dim], whole("key", tokens), *layout[dim + 1 :])
    require(shape(table) == tuple(map(size_of, layout)))
    if lists.node.target is aten.remainder.Scalar and lists.node.args[1] == tokens:  # as in `take_along_dim`
        lists = lists.operand(lists.node.args[0])
    require(value(lists.node).device == value(table).device)
    return Gathered(Laid(table, layout).behind(), lists, tokens, channels, part)


def _by_gather(picked: Laid) -> tuple[Laid, int, Layout]:
    """The lists, the dimension of the table that they index, and the table's layout in its other dimensions."""
    _, dim, indices, _ = arguments(picked.node).values()
    return picked.operand(indices), dim % len(picked.layout), picked.layout


def _by_index(picked: Laid) -> tuple[Laid, int, Layout]:
    """The same. Any other indices must count through their dimensions, as `torch.arange(batch)[:, None]` does."""
    table, indices, *_ = arguments(picked.node).values()
    given = {dim: each for dim, each in enumerate([indices] if isinstance(indices, Node) else indices) if each}
    require(all(value(each).dtype in (torch.int32, torch.int64) for each in given.values()))
    start = min(given) if max(given) - min(given) < len(given) else 0  # where the result has the indices' dimensions
    stop = start + max(len(shape(each)) for each in given.values())
    common, sliced = Laid(picked.node, picked.layout[start:stop]), iter(picked.layout[:start] + picked.layout[stop:])
    laid = {dim: common.operand(each) for dim, each in given.items()}
    listed = [dim for dim, each in laid.items() if each.digits("key")]
    require(len(listed) == 1)
    for counter in (each for dim, each in laid.items() if dim not in listed):
        require(counter.node.target is torch.ops.prims.iota.default)
        require((counter.node.kwargs["start"], counter.node.kwargs["step"]) == (0, 1))
    layout = tuple(laid[dim].layout[0] if dim in laid else next(sliced) for dim in range(len(shape(table))))
    return laid[listed[0]], listed[0], layout

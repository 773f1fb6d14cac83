"""Softmax attention over keys and values that each query gathers by a list of its own."""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from burnish.codegen.attention.digits import whole
from burnish.codegen.attention.softmax import softmax_behind
from burnish.compiler.library.gathers import gathered
from burnish.compiler.library.laid import Laid, contracted, size_of, unscaled
from burnish.compiler.library.mixing import Mix, read_mix
from burnish.compiler.library.reading import MismatchError, call, is_filled, require
from burnish.compiler.library.sighting import Call
from burnish.core.graphs import value
from burnish.ops.attention.declaring import HALVES

aten = torch.ops.aten


class _Mask(NamedTuple):
    condition: Laid
    hides: bool
    """Where it is true. Otherwise it hides where it is false."""


def read(node: Node) -> Call:
    return read_mix(node, _read)


def _read(mix: Mix) -> Call:
    v, places = gathered(mix.values, "width"), whole("key", mix.keys)
    if (softmax := softmax_behind(*mix.weights, places)) is None:
        raise MismatchError
    masked, outer_scale = unscaled(Laid(softmax.source, softmax.layout).behind())
    visible, mask = _unmasked(masked)
    scores, inner_scale = unscaled(visible)
    *sides, depth = contracted(scores, "depth")
    q, picked = sorted(sides, key=lambda side: bool(side.digits("key")))
    require(q.digits("depth") == picked.digits("depth") == whole("depth", depth))
    k = gathered(picked, "depth")
    require(k.lists.node is v.lists.node and k.lists.layout == v.lists.layout and k.tokens == v.tokens)
    dtype = mix.dtype(q, k.table, v.table, scores)
    require(outer_scale > 0 and inner_scale > 0 and (dtype in HALVES or not value(q.node).is_cuda))

    choices = [k.lists, mask.condition] if mask else [k.lists]
    digits = mix.query_digits(*(each.layout for each in (q, k.table, v.table, *choices)))
    keyed = [each for each in digits if k.table.varies_along(each) or v.table.varies_along(each)]
    listed = [each for each in digits if any(choice.varies_along(each) for choice in choices)]
    outermost = next((dim for dim in k.table.layout if dim), ())
    batch = tuple(each for each in keyed if each in listed and any(digit.holds(each) for digit in outermost))
    key_heads = tuple(each for each in keyed if each not in batch)
    queries = tuple(each for each in listed if each not in keyed)
    heads = (*key_heads, *(each for each in digits if each not in keyed + listed))
    lists = batch, queries, key_heads if any(each in listed for each in key_heads) else (), places

    found = Call("sparse_attention", copies_shared=True)
    found.lines += [
        f"q = {q.laid_as(found, batch, queries, heads, whole('depth', depth))}.to({dtype})",
        f"k = {k.laid_as(found, batch, key_heads)}.to({dtype})",
        f"v = {v.laid_as(found, batch, key_heads)}.to({dtype})",
        "# PyTorch counts a negative index from the end, and the op would leave it out.",
        f"indices = {k.lists.laid_as(found, *lists)} % {k.tokens}",
    ]
    if mask:
        hidden = "~" * (not mask.hides) + mask.condition.laid_as(found, *lists)
        found.lines.append(f"indices = indices.masked_fill({hidden}, -1)")
    settings = f"scale={outer_scale * inner_scale!r}, return_lse=True"
    found.lines.append(f"out, lse = burnish.ops.sparse_attention(q, k, v, indices, {settings})")
    if mask and not softmax.zeroes_empty_rows:
        found.lines.append("out = out.masked_fill(lse[..., None] == -torch.inf, torch.nan)  # a softmax of no key")
    found.bounds[k.lists.node] = k.tokens
    found.finite.append(v.table.node)  # the op may spoil other queries with a value that only one of them lists
    return mix.given_by(found, "out", batch, queries, heads, whole("width", size_of(mix.total.digits("width"))))


def _unmasked(scores: Laid) -> tuple[Laid, _Mask | None]:
    """The scores before -inf hid some. Any mask will do, since a hidden place is one that the list leaves out."""
    if scores.node.target is not aten.where.self:
        return scores, None
    condition, then, otherwise = call(scores.node, aten.where.self)
    hides = is_filled(then, -math.inf)
    require(hides or is_filled(otherwise, -math.inf))
    return scores.operand(otherwise if hides else then), _Mask(scores.operand(condition), hides)

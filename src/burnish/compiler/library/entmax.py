"""Entmax attention: two products, and between them any work on rows whose values are an entmax's."""

import torch
from torch.fx import Node

from burnish.codegen.attention.digits import whole
from burnish.compiler.library.entmax_probes import identify
from burnish.compiler.library.laid import multiplied, size_of
from burnish.compiler.library.mixing import Mix, read_mix
from burnish.compiler.library.reading import MismatchError, require
from burnish.compiler.library.row_functions import row_function, searches, work_behind
from burnish.compiler.library.sighting import Call
from burnish.judge.tolerance import floor


def read(node: Node) -> Call:
    return read_mix(node, _read)


def _read(mix: Mix) -> Call:
    work = work_behind(mix.weights.node)
    require(searches(work) and mix.keys >= 3)
    function, scores = row_function(work, mix.weights.layout, mix.keys)
    *sides, depth = multiplied(scores, "depth")
    (q, k), v = sorted(sides, key=lambda side: bool(side.digits("key"))), mix.values
    dtype = mix.dtype(q, k, v, scores)
    require(size_of(v.digits("width")) == depth and dtype is not torch.float64)

    position = function.position
    digits = mix.query_digits(q.layout, k.layout, v.layout, ((position,),) if position else ())
    keyed = tuple(each for each in digits if k.varies_along(each) or v.varies_along(each))
    sharing = [each for each in digits if each not in keyed]
    if position:
        queries = tuple(filter(position.holds, sharing))
        require(size_of(queries) == position.size <= mix.keys)
    else:
        queries = tuple(sorted(sharing, key=lambda each: each.size)[-1:])
    batch, key_heads = keyed[:-1], keyed[-1:]
    heads = (*key_heads, *(each for each in sharing if each not in queries))
    if (fitted := identify(function, floor(dtype))) is None:
        raise MismatchError

    found = Call("entmax_attention", copies_shared=True)
    keys, channels, width = whole("key", mix.keys), whole("depth", depth), whole("width", depth)
    settings = f"alpha={fitted.alpha!r}, is_causal={position is not None}, scale={fitted.scale!r}"
    found.lines += [
        f"q = {q.laid_as(found, batch, heads, queries, channels)}.to({dtype})",
        f"k = {k.laid_as(found, batch, key_heads, keys, channels)}.to({dtype})",
        f"v = {v.laid_as(found, batch, key_heads, keys, width)}.to({dtype})",
        f"out = burnish.ops.entmax_attention(q, k, v, {settings})",
    ]
    # On a NaN score, a form that sorts gathers at -1, which ends a CUDA context. The op skips values with no weight.
    found.finite += [q.node, k.node, v.node]
    return mix.given_by(found, "out", batch, heads, queries, width)

"""DeepSeek's lightning indexer: the `topk` of a weighted sum over heads of relu(q . k), among the first keys."""

import math

import torch
from torch.fx import Node

from burnish.codegen.attention.digits import Digit, Index, whole
from burnish.compiler.library.laid import Laid, contracted, counting, multiplied, unscaled
from burnish.compiler.library.reading import call, is_call, is_filled, is_last, require
from burnish.compiler.library.sighting import Call
from burnish.core.graphs import arguments, has_static_tensors, shape, value

aten = torch.ops.aten

_HEAD: Index = "width"
_HIDING: dict[object, tuple[int, int]] = {
    aten.ge.Tensor: (0, 0),
    aten.gt.Tensor: (0, 1),
    aten.le.Tensor: (1, 0),
    aten.lt.Tensor: (1, 1),
}
"""Which operand counts the keys, and what to add to the other to get the number that are seen."""


def read(node: Node) -> Call:
    require(node.target is aten.topk.default)
    scores, top_k, dim, largest, is_sorted = arguments(node).values()
    require(is_last(dim, scores) and largest and is_sorted and isinstance(top_k, int) and has_static_tensors(scores))
    *outer, keys = shape(scores)
    rows = math.prod(outer)
    layout = *counting("query", outer), whole("key", keys)
    visible, ends, beyond = _unmasked(Laid(scores, layout).behind(), keys)
    total, outer_scale = unscaled(visible)
    *terms, heads = contracted(total, _HEAD)
    weights, by_head = sorted(terms, key=lambda side: bool(side.digits("key")))
    rectified, scale = unscaled(by_head)
    product, inner_scale = unscaled(rectified.operand(call(rectified.node, aten.relu.default)[0]))
    *sides, depth = multiplied(product, "depth")
    q, k = sorted(sides, key=lambda side: bool(side.digits("key")))

    batch = math.prod(each.size for each in k.digits("query"))
    queries = rows // batch
    require(inner_scale > 0 and k.digits("query") == whole("query", batch, queries))
    sizes = [value(each.node).numel() for each in (q, k)]
    require(sizes == [rows * heads * depth, batch * keys * depth])
    operands = torch.promote_types(value(q.node).dtype, value(k.node).dtype)
    dtype = min(operands, value(product.node).dtype, key=lambda each: each.itemsize)
    wide = torch.promote_types(dtype, torch.float32)

    found = Call("indexer_topk")
    spread = _spread(weights, found, {"query": rows, _HEAD: heads})
    seen = ends and f"{_spread(ends, found, {'query': rows})}.reshape(q.shape[:2]).long() + {beyond}"
    found.lines += [
        f"q = {q.arranged(found, 'query', _HEAD, 'depth')}.reshape({batch}, {queries}, {heads}, {depth}).to({dtype})",
        f"k = {k.arranged(found, 'query', 'key', 'depth')}.reshape({batch}, {keys}, {depth}).to({dtype})",
        f"weights = {spread}.reshape(q.shape[:3]).to({wide}) * {outer_scale * scale * inner_scale!r}",
        f"lengths = {seen}",
        f"scores, indices = burnish.ops.indexer_topk(q, k, weights, {top_k}, lengths=lengths)",
        "# A query that sees too few keys has them all, so an empty place can name the hidden key of its number.",
        f"indices = torch.where(indices < 0, torch.arange({top_k}, device=q.device), indices)",
        "scores, order = scores.sort(descending=True, stable=True)",
    ]
    found.bounds |= {ends.node: keys + 1} if ends else {}
    return found.gives_topk(node, "scores", "indices.gather(-1, order)")


def _unmasked(scores: Laid, keys: int) -> tuple[Laid, Laid | None, int]:
    """The scores before -inf hid some, and what each query's number of keys is a sum of."""
    if not is_call(scores.node, aten.where.self):
        return scores, None, 0
    condition, filling, rest = call(scores.node, aten.where.self)
    hidden = scores.operand(condition)
    require(is_filled(filling, -math.inf) and hidden.node.target in _HIDING)
    place, beyond = _HIDING[hidden.node.target]
    counter, ends = (hidden.operand(hidden.node.args[at]) for at in (place, 1 - place))
    require(counter.node.target is torch.ops.prims.iota.default and counter.layout == (whole("key", keys),))
    require((counter.node.kwargs["start"], counter.node.kwargs["step"]) == (0, 1))
    require(value(ends.node).dtype in (torch.int32, torch.int64))
    return scores.operand(rest), ends, beyond


def _spread(tensor: Laid, found: Call, sizes: dict[Index, int]) -> str:
    """An expression for it along these indices, repeated along the digits that it lacks."""
    own, full = [], []
    for index, step in sizes.items():
        for digit in (*tensor.digits(index), Digit(index, 1, 1)):
            own += [1, digit.size]
            full += [step // (digit.step * digit.size), digit.size]
            step = digit.step
    arranged = tensor.arranged(found, *sizes)
    return arranged if own == full else f"{arranged}.reshape({own}).expand({full})"

"""Reads one ATen node as a term over its operands."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from burnish.compiler.rules import terms
from burnish.compiler.rules.ops import Axis, Convolution, Extreme, Eye, MaxPool, Pointwise, Window
from burnish.compiler.rules.terms import Term, apply, cast, make, permute, pool, reshape, times
from burnish.core.graphs import Product, arguments, has_static_tensors, is_random, is_reshape, shape, value
from burnish.core.tensors import is_static

aten, prims = torch.ops.aten, torch.ops.prims

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_SUMS = (aten.sum.dim_IntList, aten.sum.default)
MEANS = frozenset({*_SUMS, aten.mean.dim, aten.mean.default})
_ADAPTIVE_POOLS = (aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
AVERAGE_POOLS = frozenset({aten.avg_pool2d.default, aten.avg_pool3d.default, *_ADAPTIVE_POOLS})
SLICES = frozenset({aten.slice.Tensor, aten.select.int})
_MAXIMA = (aten.amax.default, aten.max.default, aten.max.dim)
_MINIMA = (aten.amin.default, aten.min.default, aten.min.dim)
_MAX_POOLS = (aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
_INDUCTORS_MAX_POOL = "prims._low_memory_max_pool_with_offsets.default"  # which exists once Inductor is imported


@dataclass(frozen=True)
class Reading:
    operands: Sequence[Node]
    build: Callable[..., Term]
    """From the operands' terms."""
    private: Sequence[Node] = ()
    """Further nodes that the term stands for, and that nothing else reads."""


def read(node: Node) -> Reading | None:
    """None for an op that the search does not know."""
    if node.op != "call_function":
        return None
    if is_extreme(node):
        return _extreme(node)
    if not has_static_tensors(node) or value(node).dtype not in (*_FLOATS, torch.bool) or not node.all_input_nodes:
        return None
    first = node.all_input_nodes[:1]
    if is_reshape(node) or node.target is aten.clone.default:
        return Reading(first, lambda x: reshape(x, shape(node)))
    if node.target is aten.permute.default:
        return Reading(first, lambda x: permute(x, (dim % len(x.shape) for dim in arguments(node)["dims"])))
    if node.target in SLICES:
        return Reading(first, lambda x: _slice(node, x))
    if node.target is terms.CAST or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return _diagonal(node) or _pointwise(node)
    if any(value(each).dtype not in _FLOATS for each in (node, *node.all_input_nodes)):
        return None
    if node.target in MEANS:
        return Reading(first, lambda x: _mean(node, x))
    if node.target in AVERAGE_POOLS:
        return _average_pool(node)
    if node.target is aten.convolution.default:
        return Reading([arg for arg in node.args[:3] if isinstance(arg, Node)], lambda *args: _convolution(node, *args))
    if product := Product.of(node):
        return Reading([product.left, product.right, *filter(None, [product.bias])], lambda *x: _product(product, *x))
    return None


def is_extreme(node: Node) -> bool:
    """Whether a node is the values of a maximum, a minimum or a max pool."""
    is_first_result = node.target is operator.getitem and node.args[1] == 0
    op = node.all_input_nodes[0].target if is_first_result else node.target
    if op in _MAXIMA + _MINIMA + _MAX_POOLS or (is_first_result and str(op) == _INDUCTORS_MAX_POOL):
        return is_static(node.meta.get("val"))
    return False


def _dims(node: Node, rank: int) -> list[int]:
    given = arguments(node).get("dim")
    return sorted({dim % rank for dim in ([given] if isinstance(given, int) else given or range(rank))}) if rank else []


def _per_dim(setting: Any, count: int) -> tuple[int, ...]:
    values = (setting,) if isinstance(setting, int) else tuple(setting)
    return values * count if len(values) == 1 else values


def _slice(node: Node, x: Term) -> Term:
    given = arguments(node)
    dim = given["dim"] % len(x.shape)
    if node.target is aten.select.int:
        return reshape(pool(x, {dim: Window(given["index"] % x.shape[dim], 1, 1, 1)}), shape(node))
    kept = range(x.shape[dim])[given["start"] : given["end"] : given["step"]]
    return pool(x, {dim: Window(kept.start, 1, kept.step, len(kept))})


def _mean(node: Node, x: Term) -> Term:
    """A sum is a mean times a count, since a sum of weights could overflow float16 where the result does not."""
    dims = _dims(node, len(x.shape))
    result = reshape(terms.mean(cast(x, value(node).dtype), dims), shape(node))
    return times(result, math.prod(x.shape[dim] for dim in dims)) if node.target in _SUMS else result


def _average_pool(node: Node) -> Reading | None:
    """Only if every window is whole and lies inside the input."""
    given, before, after = arguments(node), shape(node.all_input_nodes[0]), shape(node)
    count = 2 if "2d" in str(node.target) else 3
    dims = range(len(before) - count, len(before))
    if node.target in _ADAPTIVE_POOLS:
        if any(before[dim] % after[dim] for dim in dims):
            return None
        sizes = steps = tuple(before[dim] // after[dim] for dim in dims)
    else:
        if any(_per_dim(given["padding"], count)) or given["divisor_override"]:
            return None
        sizes, steps = _per_dim(given["kernel_size"], count), _per_dim(given["stride"] or given["kernel_size"], count)
    windows = {dim: Window(0, size, step, after[dim]) for dim, size, step in zip(dims, sizes, steps, strict=True)}
    if any(window.stop > before[dim] for dim, window in windows.items()):
        return None
    return Reading(node.all_input_nodes, lambda x: pool(x, windows))


def _extreme(node: Node) -> Reading | None:
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    source, *others = call.all_input_nodes
    if others or not is_static(source.meta.get("val")) or not value(source).numel() or value(node).dtype not in _FLOATS:
        return None
    if call is not node and len(call.users) > 1:  # which of two equal values has the index depends on the order of ops
        return None
    rank, private = len(shape(source)), [call] * (call is not node)
    if call.target in _MAXIMA + _MINIMA:
        extreme = Extreme(tuple(_dims(call, rank)), call.target in _MAXIMA)
        kept = [1 if dim in extreme.dims else size for dim, size in enumerate(shape(source))]
        return Reading([source], lambda x: reshape(make(extreme, [x], kept, x.dtype), shape(node)), private)
    _, kernel, stride, padding, dilation, ceil_mode = arguments(call).values()
    count = 2 + _MAX_POOLS.index(call.target) if call.target in _MAX_POOLS else len(kernel)
    settings = [_per_dim(each, count) for each in (kernel, stride or kernel, padding, dilation)]
    if max(settings[2]) > 0 and max(settings[3]) > 1:  # a window may then hold nothing but padding
        return None
    op = MaxPool(tuple(range(rank - count, rank)), (*settings, ceil_mode))
    return Reading([source], lambda x: make(op, [x], shape(node), x.dtype), private)


def _pointwise(node: Node) -> Reading | None:
    operands, dtype = [arg for arg in node.args if isinstance(arg, Node)], value(node).dtype
    settings = [*(arg for arg in node.args if not isinstance(arg, Node)), *node.kwargs.values()]
    if not all(isinstance(each, int | float | str | torch.dtype | None) for each in settings) or is_random(node.target):
        return None
    if any(value(each).is_complex() for each in operands):
        return None
    if node.target is terms.CAST:
        return Reading(operands, lambda x: cast(x, dtype))
    if any(not shape(each) and value(each).dtype != dtype for each in operands):
        return None  # given the result's rank, it would take part in type promotion
    template = tuple(... if isinstance(arg, Node) else arg for arg in node.args)
    op = Pointwise(node.target, template, tuple(node.kwargs.items()))  # type: ignore[arg-type]
    return Reading(operands, lambda *args: terms.pointwise(op, args, dtype))


def _diagonal(node: Node) -> Reading | None:
    """`where(arange(n) == arange(n)[:, None], entries, 0)`, which is what `diag` and `diag_embed` become."""
    if node.target is not aten.where.self or len(node.all_input_nodes) != 3:
        return None
    mask, entries, zero = node.all_input_nodes
    views, equal = _through_reshapes(mask)
    if equal.target is not aten.eq.Tensor or zero.target is not aten.scalar_tensor.default or zero.args[0] != 0:
        return None
    private, size = {zero, *views, equal}, max(shape(equal), default=1)
    for side in equal.all_input_nodes:
        views, index = _through_reshapes(side)
        counts = index.target is prims.iota.default and (index.kwargs["start"], index.kwargs["step"]) == (0, 1)
        if not counts or shape(index) != (size,) or size not in shape(side) or value(index).dtype != torch.int64:
            return None
        private |= {*views, index}
    is_square = [each for each in shape(mask) if each > 1] == [size, size]
    if not is_square or value(entries).dtype != value(node).dtype:
        return None
    if not all({node, *private}.issuperset(each.users) for each in private):
        return None
    eye, op = (
        make(Eye(shape(mask), value(node).device), (), shape(mask), torch.bool),
        Pointwise(torch.where, (..., ..., 0)),
    )
    return Reading([entries], lambda x: terms.pointwise(op, [eye, x], x.dtype), sorted(private))


def _through_reshapes(node: Node) -> tuple[list[Node], Node]:
    views = []
    while is_reshape(node):
        views.append(node)
        node = node.all_input_nodes[0]
    return views, node


def _product(product: Product, left: Term, right: Term, bias: Term | None = None) -> Term:
    *batch, m, k = left.shape
    right = permute(right, (*range(len(batch)), len(batch) + 1, len(batch)))
    result = terms.dot(reshape(left, (*batch, m, 1, k)), reshape(right, (*batch, 1, product.sizes[2], k)))
    result = times(result, product.alpha)
    return apply(aten.add.Tensor, result, times(bias, product.beta)) if bias else result


def _convolution(node: Node, x: Term, weight: Term, bias: Term | None = None) -> Term:
    given, count = arguments(node), len(x.shape) - 2
    settings = (_per_dim(given[name], count) for name in Axis._fields)
    result = terms.convolve(Convolution(tuple(map(Axis, *settings)), given["transposed"], given["groups"]), x, weight)
    return apply(aten.add.Tensor, result, reshape(bias, bias.shape + (1,) * count)) if bias else result

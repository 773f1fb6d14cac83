"""Reads a graph's arithmetic exactly, and looks through the ops that only move or convert numbers.

A drawn input can miss a clamp or a constant, so a reader must account for every op that it replaces. It need not prove
where each element goes: a wrong arrangement is wrong on every input, and the judge rejects it.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from burnish.codegen.attention.digits import CAST, Layout, is_move, of_operand
from burnish.core.graphs import Product, arguments, has_static_tensors, shape, value
from burnish.core.tensors import is_static

aten = torch.ops.aten


class MismatchError(Exception):
    """The graph computes something else here."""


def require(holds: object) -> None:
    if not holds:
        raise MismatchError


def has_fixed_shape(node: Any) -> bool:
    """Whether it is a non-empty tensor of known size, whatever it is made from: it may be one result of a `topk`."""
    return isinstance(node, Node) and is_static(node.meta.get("val")) and value(node).numel() > 0


def is_cast(node: Node) -> bool:
    """Between ordinary floating-point types. One through FP8 or integers is part of the arithmetic."""
    ends = (value(each) for each in (node, *node.all_input_nodes))
    return node.target is CAST and all(each.is_floating_point() and each.itemsize > 1 for each in ends)


def behind(node: Any) -> Node:
    """The last node up to this one that computes something."""
    require(isinstance(node, Node))
    while is_move(node) or is_cast(node):
        node = node.all_input_nodes[0]
    return node  # type: ignore[no-any-return]


def layout_behind(node: Node, layout: Layout) -> Layout:
    """That of `behind(node)`."""
    while node is not behind(node):
        if (found := of_operand(node, layout, source := node.all_input_nodes[0])) is None:
            raise MismatchError
        node, layout = source, found
    return layout


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and behind(node).target in targets


def call(node: Any, *targets: Any) -> list[Any]:
    """All arguments, in the order of its schema, of the op that computes `node`."""
    require(is_call(node, *targets))
    return list(arguments(behind(node)).values())


def result(node: Any, target: Any, index: int) -> Node:
    """The call of which `node` is one result."""
    require(is_call(node, operator.getitem))
    source, place = behind(node).args
    require(place == index and is_call(source, target))
    return behind(source)


def is_filled(node: Any, number: float) -> bool:
    if is_call(node, aten.scalar_tensor.default):
        return bool(behind(node).args[0] == number)
    return bool(is_call(node, aten.full.default) and behind(node).args[1] == number)


def terms(node: Any, target: Any = aten.add.Tensor) -> list[Any]:
    """The two operands of a plain sum, or of a plain difference."""
    *operands, alpha = call(node, target)
    require(alpha == 1)
    return operands


def factors(node: Any, most: int) -> list[Node]:
    """Of a product of tensors, however it is bracketed."""
    require(isinstance(node, Node))
    if not is_call(node, aten.mul.Tensor):
        return [node]
    require(most > 1)
    found = [each for side in call(node, aten.mul.Tensor) for each in factors(side, most - 1)]
    require(len(found) <= most)
    return found


def is_last(dims: Any, node: Node) -> bool:
    """Whether `dims`, which is one or a list, names just the last dimension of `node`."""
    return (list(dims) if isinstance(dims, list | tuple) else [dims]) in ([-1], [len(shape(node)) - 1])


def columns(node: Node) -> tuple[Node, range]:
    """The tensor of whose last dimension `node` is a part, and which part. That may be itself, and all of it."""
    part = behind(node)
    if part.target is aten.slice.Tensor:
        source, dim, *bounds = call(part, aten.slice.Tensor)
        require(has_static_tensors(part) and is_last(dim, source))
        return source, range(shape(source)[-1])[slice(*bounds)]
    if part.target is operator.getitem and is_call(part.args[0], aten.split.Tensor, aten.split_with_sizes.default):
        split, place = behind(part.args[0]), part.args[1]
        source, _, dim = arguments(split).values()
        require(is_last(dim, source))
        start = sum(each.shape[-1] for each in split.meta["val"][:place])
        require(isinstance(start, int) and isinstance(shape(part)[-1], int))
        return source, range(start, start + shape(part)[-1])
    require(has_static_tensors(node) and shape(node))
    return node, range(shape(node)[-1])


def linear(node: Node) -> Product:
    """Its `right` is the weight, transposed."""
    product = Product.of(behind(node))
    if product is None or len(shape(product.node)) != 2 or (product.alpha, product.beta) != (1, 1):
        raise MismatchError
    require(product.bias is None or shape(product.bias) == product.sizes[2:3])
    return product


def silu_input(node: Node) -> Node:
    """x of x / (exp(-x) + 1)."""
    x, below = call(node, aten.div.Tensor)
    power, one = terms(below)
    (negated,) = call(call(power, aten.exp.default)[0], aten.neg.default)
    require(one == 1 and negated is x)
    return x  # type: ignore[no-any-return]


class Norm(NamedTuple):
    x: Node
    weight: Node | None
    bias: Node | None
    eps: float


def layer_norm(node: Node) -> Norm:
    """Over the last dimension."""
    weight = bias = None
    if is_call(node, aten.add.Tensor):
        node, bias = terms(node)
    centred, scale = call(node, aten.mul.Tensor)
    if not is_call(scale, aten.rsqrt.default):
        weight, (centred, scale) = scale, call(centred, aten.mul.Tensor)
    (x, mean), (variance, eps) = terms(centred, aten.sub.Tensor), terms(call(scale, aten.rsqrt.default)[0])
    moments = result(variance, aten.var_mean.correction, 0)
    source, dims, correction, keeps = arguments(moments).values()
    require(result(mean, aten.var_mean.correction, 1) is moments and behind(source) is behind(x))
    require(is_last(dims, source) and correction == 0 and keeps and isinstance(eps, float))
    require(all(each is None or (isinstance(each, Node) and shape(each) == shape(x)[-1:]) for each in (weight, bias)))
    is_own = is_cast(source) and all(user in (moments, behind(centred)) for user in source.users)
    return Norm(source.all_input_nodes[0] if is_own else source, weight, bias, eps)

"""mean(x @ W, rows) -> mean(x, rows) @ W, and mean(x @ W, columns) -> x @ mean(W, columns)"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.codegen.matmul.frame import group_dims
from burnish.compiler.rules.match import Match, Tensors
from burnish.core.graphs import Product, arguments, has_static_tensors, is_reshape, shape, value

aten = torch.ops.aten

_SUMS, _MEANS = (aten.sum.dim_IntList, aten.sum.default), (aten.mean.dim, aten.mean.default)
_CASTS = (torch.ops.prims.convert_element_type.default, aten.clone.default)
_LONGEST_PATH = 16  # linear ops between a product and its reduction


@dataclass(frozen=True)
class _Mean:
    """Of a tensor seen in the shape `view`, over `dims`, which stay with size 1."""

    view: tuple[int, ...]
    dims: tuple[int, ...]

    def spread(self, operand: torch.Tensor, full: Sequence[int]) -> torch.Tensor:
        """An operand that is broadcast to `full`, in the view, with size 1 where it only repeats itself."""
        operand = operand.expand(*full).reshape(self.view)
        return operand[tuple(slice(None if stride else 1) for stride in operand.stride())]

    def of(self, operand: torch.Tensor, full: Sequence[int]) -> torch.Tensor:
        return _mean(self.spread(operand, full), self.dims)

    def is_constant(self, operand: object, full: Sequence[int]) -> bool:
        if not isinstance(operand, Node):
            return True
        spread = self.spread(torch.empty_strided(shape(operand), value(operand).stride(), device="meta"), full)
        return all(spread.shape[dim] == 1 for dim in self.dims)


@dataclass(frozen=True)
class _Moved:
    """A node's mean, computed without the node."""

    nodes: list[Node]
    compute: Callable[[Tensors], torch.Tensor]


def reduce_through_linear(node: Node) -> Match | None:
    """A sum or mean moves through linear ops into a product's operands, so that the product shrinks."""
    if node.target not in _SUMS + _MEANS or not has_static_tensors(node) or not value(node).is_floating_point():
        return None
    (source,) = node.all_input_nodes
    view = shape(source)
    dims = tuple({dim % len(view) for dim in arguments(node).get("dim") or range(len(view))}) if view else ()
    if not (moved := _move(source, _Mean(view, dims), _LONGEST_PATH)):
        return None

    def compute(tensors: Tensors) -> Tensors:
        # Means, since a sum of weights could overflow fp16 where the result does not.
        result = moved.compute(tensors).to(value(node).dtype).reshape(shape(node))
        return {node: result * math.prod(view[dim] for dim in dims) if node.target in _SUMS else result}

    return Match([*moved.nodes, node], compute)


def _move(node: object, mean: _Mean, depth: int) -> _Moved | None:
    # A value that something else reads has to be computed in full anyway.
    if not isinstance(node, Node) or len(node.users) > 1 or not depth or not has_static_tensors(node):
        return None
    if product := Product.of(node):
        return _into_product(product, mean)
    if node.target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
        return _through_arithmetic(node, mean, depth)

    after: Callable[[torch.Tensor], torch.Tensor]
    if is_reshape(node) or (node.target in _CASTS and value(node).is_floating_point()):
        after = lambda inner: inner.to(value(node).dtype)  # noqa: E731
    elif node.target is aten.neg.default:
        after = torch.neg
    elif node.target is aten.permute.default and mean.view == shape(node):
        order = [dim % len(mean.view) for dim in arguments(node)["dims"]]
        mean = _Mean(shape(node.all_input_nodes[0]), tuple(order[dim] for dim in mean.dims))
        after = lambda inner: inner.permute(order)  # noqa: E731
    else:
        return None
    moved = _move(node.args[0], mean, depth - 1)
    return _Moved([*moved.nodes, node], lambda tensors: after(moved.compute(tensors))) if moved else None


def _through_arithmetic(node: Node, mean: _Mean, depth: int) -> _Moved | None:
    """A sum passes whatever its terms are. A product needs a factor that is constant along the reduced dimensions."""
    operands, full = node.args[:2], shape(node)
    is_sum = node.target in (aten.add.Tensor, aten.sub.Tensor)
    movable = [
        is_sum or (mean.is_constant(operands[1], full) and operands[0] is not operands[1]),
        is_sum or (mean.is_constant(operands[0], full) and node.target is aten.mul.Tensor),
    ]
    moves = [
        _move(operand, mean, depth - 1) if may and isinstance(operand, Node) and _fills(operand, full) else None
        for operand, may in zip(operands, movable, strict=True)
    ]
    if not any(moves):
        return None

    def compute(tensors: Tensors) -> torch.Tensor:
        computed = {
            each: moved.compute(tensors) for each, moved in dict(zip(operands, moves, strict=True)).items() if moved
        }
        means = [
            computed[each] if each in computed else mean.of(tensors[each], full) if isinstance(each, Node) else each
            for each in operands
        ]
        result: torch.Tensor = node.target(*means, **node.kwargs)  # type: ignore[operator]
        return result.to(value(node).dtype)

    return _Moved([*(each for moved in moves if moved for each in moved.nodes), node], compute)


def _into_product(product: Product, mean: _Mean) -> _Moved | None:
    batch, m, n, k = product.sizes
    groups = group_dims(mean.view, (batch, m, n))
    if groups is None or not any(mean.view[dim] > 1 for dim in mean.dims if dim not in groups[0]):
        return None

    def shrunk(operand: torch.Tensor, group: range) -> torch.Tensor:
        """[batch, outer, K], with the mean over the group's reduced dimensions."""
        unfolded = operand.reshape(batch, *(mean.view[dim] for dim in group), k)
        return _mean(unfolded, [1 + dim - group.start for dim in mean.dims if dim in group]).reshape(batch, -1, k)

    def compute(tensors: Tensors) -> torch.Tensor:
        left, right = shrunk(tensors[product.left], groups[1]), shrunk(tensors[product.right].mT, groups[2]).mT
        kept = [1 if dim in mean.dims and dim not in groups[0] else size for dim, size in enumerate(mean.view)]
        result = _mean((left[0] @ right[0] if batch == 1 else left @ right).reshape(kept), mean.dims)
        result = result if product.alpha == 1 else product.alpha * result
        if product.bias is None:
            return result
        return result.add(mean.of(tensors[product.bias], shape(product.node)), alpha=product.beta)

    return _Moved([product.node], compute)


def _fills(operand: Node, full: Sequence[int]) -> bool:
    return value(operand).numel() == math.prod(full)


def _mean(tensor: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    dims = [dim for dim in dims if tensor.shape[dim] > 1]
    if not dims:
        return tensor
    return (tensor if tensor.is_floating_point() else tensor.float()).mean(dims, keepdim=True)

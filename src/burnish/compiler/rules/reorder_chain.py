"""(A @ B) @ C -> A @ (B @ C), in whichever order takes the fewest multiplications"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from burnish.compiler.rules.match import Match, Tensors
from burnish.core.graphs import Product, is_reshape, shape

_LEAST_SAVING = 0.8  # a new order must need at most this share of the arithmetic
_MOST_NODES = 48  # of one chain, views included; the search for the best order is cubic in its length


@dataclass(frozen=True)
class _Factor:
    node: Node
    rows: int
    cols: int
    transposed: bool = False

    def read(self, tensors: Tensors) -> torch.Tensor:
        matrix = torch.atleast_2d(tensors[self.node])
        return matrix.mT if self.transposed else matrix  # type: ignore[no-any-return]


_Term = tuple[_Factor, ...]


def reorder_chain(node: Node) -> Match | None:
    """Products that feed only each other. A bias inside the chain becomes a chain of its own: (xA + b)B = xAB + bB."""
    root = Product.of(node)
    if root is None or root.alpha != 1 or _feeds_a_chain(root):
        return None
    nodes = [node]
    terms = _terms(root, nodes)
    before = sum(product.flops for product in map(Product.of, nodes) if product)
    after = sum(2 * root.sizes[0] * _best_order(term)[0] for term in terms)
    if len(nodes) == 1 or after > _LEAST_SAVING * before:
        return None

    def compute(tensors: Tensors) -> Tensors:
        result = functools.reduce(torch.add, (_multiply(term, tensors) for term in terms))
        return {node: result if root.bias is None else result.add(tensors[root.bias], alpha=root.beta)}

    return Match(nodes, compute)


def _terms(product: Product, nodes: list[Node]) -> list[_Term]:
    """The product without its bias, as a sum of chains. `nodes` gains what that takes apart."""
    lefts, (right,) = _expand(product.left, nodes, with_bias=True), _expand(product.right, nodes, with_bias=False)
    return [left + right for left in lefts]


def _expand(operand: Node, nodes: list[Node], with_bias: bool) -> list[_Term]:
    path, inner, transposed = _inner_product(operand)
    if inner is None or (inner.bias and (transposed or not with_bias)) or len(nodes) > _MOST_NODES:
        return [(_Factor(operand, *shape(operand)[-2:]),)]  # type: ignore[arg-type]
    nodes += [*path, inner.node]
    if with_bias and not transposed:
        return _terms(inner, nodes) + ([(_Factor(inner.bias, 1, inner.sizes[2]),)] if inner.bias else [])
    (left,), (right,) = (_expand(each, nodes, with_bias=False) for each in (inner.left, inner.right))
    if not transposed:
        return [left + right]
    return [tuple(replace(f, rows=f.cols, cols=f.rows, transposed=not f.transposed) for f in reversed(left + right))]


def _inner_product(operand: Node) -> tuple[list[Node], Product | None, bool]:
    """The product that `operand` is, or is the transpose of, if nothing else reads it; and the views in between."""
    path, node = [], operand
    transposed = node.target is torch.ops.aten.permute.default and len(shape(node)) == 2 and node.args[1] == [1, 0]
    while len(node.users) == 1 and (is_reshape(node) or (transposed and node is operand)):
        path.append(node)
        node = node.all_input_nodes[0]
    inner = Product.of(node)
    if inner is None or len(node.users) > 1 or shape(node) != shape(operand)[:: -1 if transposed else 1]:
        return [], None, False
    is_plain = inner.alpha == inner.beta == 1 and (inner.bias is None or shape(inner.bias) == inner.sizes[2:3])
    read_once = sum(each is operand for each in next(iter(operand.users)).args) == 1
    return (path, inner, transposed) if is_plain and read_once else ([], None, False)


def _feeds_a_chain(product: Product) -> bool:
    """Whether a later product takes this one apart, so that the chain is reordered from there."""
    node = product.node
    while len(node.users) == 1:
        node = next(iter(node.users))
        if outer := Product.of(node):
            nodes: list[Node] = []
            _terms(outer, nodes)
            return outer.alpha == 1 and product.node in nodes
        if not (is_reshape(node) or node.target is torch.ops.aten.permute.default):
            break
    return False


def _best_order(term: Sequence[_Factor]) -> tuple[int, int]:
    """The fewest multiplications, and how many factors then stand left of the last product."""
    return _search((term[0].rows, *(factor.cols for factor in term)))


@functools.lru_cache(maxsize=4096)
def _search(sizes: tuple[int, ...]) -> tuple[int, int]:
    options = (
        (_search(sizes[: cut + 1])[0] + _search(sizes[cut:])[0] + sizes[0] * sizes[cut] * sizes[-1], cut)
        for cut in range(1, len(sizes) - 1)
    )
    return min(options, default=(0, 0))


def _multiply(term: _Term, tensors: Tensors) -> torch.Tensor:
    if len(term) == 1:
        return term[0].read(tensors)
    cut = _best_order(term)[1]
    return _multiply(term[:cut], tensors) @ _multiply(term[cut:], tensors)

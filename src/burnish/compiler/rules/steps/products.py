"""Steps at a matrix product."""

from collections.abc import Iterator

import torch

from burnish.compiler.rules.algebra import ADDITIONS, SCALINGS, SUBTRACTIONS, is_constant, scalings, target
from burnish.compiler.rules.ops import Dot, Eye
from burnish.compiler.rules.terms import Term, apply, dot, exposed, mean, permute, pointwise, reshape

aten = torch.ops.aten


def reassociate(term: Term) -> Iterator[Term]:
    """(A @ B) @ C <-> A @ (B @ C)"""
    for side, inner, other in _sides(term):
        if not isinstance(inner.op, Dot):
            continue
        last = len(term.shape)
        for far, near in (inner.args, inner.args[::-1]):
            if far.shape[last] == 1:  # only `near` runs along the dimension that the outer product sums over
                near = permute(near, (*range(last), last + 1, last))
                joined = _dot(side, near, reshape(other, (*other.shape[:-1], 1, other.shape[-1])))
                yield _dot(side, reshape(far, (*far.shape[:last], far.shape[-1])), joined)


def product_through_affine(term: Term) -> Iterator[Term]:
    """(x @ A + b) @ B -> (x @ A) @ B + b @ B, and (x @ A * s) @ B -> (x @ A) @ B * s, so that the products meet"""
    for side, inner, other in _sides(term):
        if not _hides_product(inner) or any(arg.dtype != term.dtype for arg in inner.args):
            continue
        is_sum = target(inner) in ADDITIONS | SUBTRACTIONS and len(inner.args) == 2
        if is_sum and all(arg.shape[-1] == inner.shape[-1] for arg in inner.args):
            yield pointwise(inner.op, [_dot(side, arg, other) for arg in inner.args], term.dtype)
        # The scale may be what keeps a product within float16's range.
        for index, factor in scalings(inner) if term.dtype is not torch.float16 else ():
            if is_constant(factor, -1):
                args = [
                    _dot(side, arg, other) if place == index else reshape(arg, arg.shape[:-1])
                    for place, arg in enumerate(inner.args)
                ]
                yield pointwise(inner.op, args, term.dtype)


def scale_by_diagonal(term: Term) -> Iterator[Term]:
    """diag(d) @ B -> d[:, None] * B

    The zeros of the matrix spread a NaN in B over its column. So does the mean of B - B, which is otherwise zero.
    """
    last = len(term.shape)
    for _, inner, other in _sides(term):
        if target(inner) is not torch.where or not isinstance(inner.args[0].op, Eye):
            continue
        eye, entries = inner.args
        row, column = (dim for dim, size in enumerate(eye.shape) if size > 1)
        if column != last or other.shape[row] > 1 or min(entries.shape[row], entries.shape[last]) > 1:
            continue
        order = [last if dim == row else row if dim == last else dim for dim in range(last + 1)]
        other, entries = permute(other, order), permute(entries, order) if entries.shape[last] > 1 else entries
        spread = mean(apply(aten.sub.Tensor, other, other), [row])
        yield reshape(apply(aten.add.Tensor, apply(aten.mul.Tensor, other, entries), spread), term.shape)


def _sides(term: Term) -> list[tuple[int, Term, Term]]:
    """Each operand with its place and the other one."""
    return [(side, exposed(term.args[side]), term.args[1 - side]) for side in (0, 1)]


def _dot(side: int, operand: Term, other: Term) -> Term:
    """With `operand` on the given side, so that the result keeps its layout."""
    return dot(other, operand) if side else dot(operand, other)


def _hides_product(term: Term) -> bool:
    if not term.is_view and target(term) not in ADDITIONS | SUBTRACTIONS | SCALINGS:
        return isinstance(term.op, Dot)
    return any(map(_hides_product, dict.fromkeys(term.args)))

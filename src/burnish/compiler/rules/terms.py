"""Immutable expressions over `ops`. Equal terms are one object, which is how the search merges duplicates."""

import math
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from burnish.compiler.rules.ops import (
    Convolution,
    Dot,
    Eye,
    Op,
    Permute,
    Pointwise,
    Pool,
    Reshape,
    Shape,
    Sums,
    Window,
)

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default


@dataclass(frozen=True, eq=False)
class Term:
    """Made by `make` and the functions below it."""

    op: Op
    args: tuple["Term", ...]
    shape: Shape
    dtype: torch.dtype

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_view(self) -> bool:
        return isinstance(self.op, Reshape | Permute)


_TERMS: weakref.WeakValueDictionary[object, Term] = weakref.WeakValueDictionary()


def make(op: Op, args: Iterable[Term], shape: Iterable[int], dtype: torch.dtype) -> Term:
    fields = op, tuple(args), tuple(shape), dtype
    return _TERMS.get(fields) or _TERMS.setdefault(fields, Term(*fields))


def subterms(roots: Iterable[Term], given: Container[Term] = ()) -> dict[Term, None]:
    """Each once, operands first. Those `given` are left out, with whatever only they read."""
    found: dict[Term, None] = {}

    def visit(terms: Iterable[Term]) -> None:
        for term in terms:
            if term not in found and term not in given:
                visit(term.args)
                found[term] = None

    visit(roots)
    return found


def evaluate(root: Term, given: Mapping[Term, torch.Tensor]) -> torch.Tensor:
    values = dict(given)
    for term in subterms([root], given):
        values[term] = term.op.run(*(values[arg] for arg in term.args)).to(term.dtype)
    return values[root]


def with_args(term: Term, args: Sequence[Term]) -> Term:
    """The same op over other operands of the same shapes."""
    if isinstance(term.op, Reshape):
        return reshape(args[0], term.shape)
    if isinstance(term.op, Permute):
        return permute(args[0], term.op.order)
    return make(term.op, args, term.shape, term.dtype)


def reshape(x: Term, shape: Iterable[int]) -> Term:
    shape = tuple(shape)
    x = x.args[0] if isinstance(x.op, Reshape) else x
    if isinstance(x.op, Eye) and _long(shape) == _long(x.shape):
        return make(Eye(shape, x.op.device), (), shape, x.dtype)
    return x if shape == x.shape else make(Reshape(shape), [x], shape, x.dtype)


def permute(x: Term, order: Iterable[int]) -> Term:
    order = tuple(order)
    if isinstance(x.op, Permute):
        inner = x.op.order
        x, order = x.args[0], tuple(inner[dim] for dim in order)
    shape, moved = [x.shape[dim] for dim in order], [dim for dim in order if x.shape[dim] > 1]
    if moved == sorted(moved) or isinstance(x.op, Eye):
        return reshape(x, shape)
    return make(Permute(order), [x], shape, x.dtype)


def pointwise(op: Op, args: Sequence[Term], dtype: torch.dtype) -> Term:
    rank = max(len(arg.shape) for arg in args)
    args = [reshape(arg, (1,) * (rank - len(arg.shape)) + arg.shape) for arg in args]
    return make(op, args, _broadcast(args), dtype)


def apply(target: Callable[..., torch.Tensor], x: Term, other: Term | float) -> Term:
    """Arithmetic in the dtype of `x`."""
    if isinstance(other, Term):
        return pointwise(Pointwise(target, (..., ...)), [x, other], x.dtype)
    return pointwise(Pointwise(target, (..., other)), [x], x.dtype)


def times(x: Term, factor: float) -> Term:
    return x if factor == 1 else apply(aten.mul.Tensor, x, factor)


def cast(x: Term, dtype: torch.dtype) -> Term:
    return x if x.dtype == dtype else pointwise(Pointwise(CAST, (..., dtype)), [x], dtype)


def pool(x: Term, windows: Mapping[int, Window]) -> Term:
    """Dimensions of size 1 count as broadcast, and stay as they are."""
    kept = {
        dim: window._replace(step=1) if window.outputs == 1 else window
        for dim, window in sorted(windows.items())
        if x.shape[dim] > window.outputs
    }
    shape = (kept[dim].outputs if dim in kept else size for dim, size in enumerate(x.shape))
    return make(Pool(tuple(kept.items())), [x], shape, x.dtype) if kept else x


def mean(x: Term, dims: Iterable[int]) -> Term:
    return pool(x, {dim: Window(0, x.shape[dim], 1, 1) for dim in dims})


def sums(x: Term, ranges: Mapping[int, Sequence[range]], divisor: int) -> Term:
    changed = {
        dim: tuple(each)
        for dim, each in sorted(ranges.items())
        if list(each) != [range(index, index + 1) for index in range(x.shape[dim])]
    }
    shape = (len(changed[dim]) if dim in changed else size for dim, size in enumerate(x.shape))
    return make(Sums(tuple(changed.items()), divisor), [x], shape, x.dtype) if changed else times(x, 1 / divisor)


def dot(a: Term, b: Term) -> Term:
    return make(Dot(), [a, b], _broadcast([a, b])[:-1], a.dtype)


def convolve(op: Convolution, x: Term, weight: Term) -> Term:
    channels = weight.shape[1] * op.groups if op.transposed else weight.shape[0]
    sizes = zip(op.axes, x.shape[2:], weight.shape[2:], strict=True)
    lengths = (axis.length(size, taps, op.transposed) for axis, size, taps in sizes)
    return make(op, [x, weight], (x.shape[0], channels, *lengths), x.dtype)


def exposed(term: Term) -> Term:
    """An equal term with the pointwise op or product on top that views hide, if the views can move to its operands."""
    if not term.is_view or not isinstance((inner := exposed(term.args[0])).op, Pointwise | Dot):
        return term
    rank, args = len(inner.shape), []
    for arg in inner.args:
        if isinstance(term.op, Permute):
            args.append(permute(arg, (*term.op.order, *range(rank, len(arg.shape)))))
            continue
        shape = [1] * len(term.shape)
        for old, new in matching_dims(inner.shape, term.shape):
            if len({arg.shape[dim] > 1 for dim in old}) > 1:
                return term  # a dimension along which the operand is broadcast merges with one along which it is not
            for dim in new if arg.shape[old[0]] > 1 else ():
                shape[dim] = term.shape[dim]
        args.append(reshape(arg, (*shape, *arg.shape[rank:])))
    return make(inner.op, args, term.shape, term.dtype)


def matching_dims(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of dimensions that hold the same elements in both shapes. Those of size 1 are in none."""
    olds, news = ([dim for dim, size in enumerate(shape) if size > 1] for shape in (old, new))
    runs = []
    while olds:
        ours, theirs = [olds.pop(0)], [news.pop(0)]
        while gap := math.prod(old[dim] for dim in ours) - math.prod(new[dim] for dim in theirs):
            (theirs if gap > 0 else ours).append((news if gap > 0 else olds).pop(0))
        runs.append((ours, theirs))
    return runs


def _broadcast(args: Sequence[Term]) -> Shape:
    return tuple(map(max, zip(*(arg.shape for arg in args), strict=True)))


def _long(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]

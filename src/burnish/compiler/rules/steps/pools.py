"""Steps that move a mean, an average pool or a slice one op upstream, but for those into a convolution."""

import functools
from collections.abc import Callable, Iterator

from burnish.compiler.rules.algebra import SUMS, is_constant, scalings, target
from burnish.compiler.rules.ops import Dot, Input, Permute, Pointwise, Pool, Reshape, Window
from burnish.compiler.rules.terms import (
    Term,
    cast,
    dot,
    exposed,
    matching_dims,
    permute,
    pointwise,
    pool,
    reshape,
)

Windows = dict[int, Window]


def split(term: Term, moves: Callable[[int, Window], bool]) -> tuple[Windows, Windows]:
    """A pool's windows that move, and those that stay. Windows along different dimensions commute."""
    windows = term.op.windows if isinstance(term.op, Pool) else ()
    moved = {dim: window for dim, window in windows if moves(dim, window)}
    return moved, {dim: window for dim, window in windows if dim not in moved}


def pool_through_view(term: Term) -> Iterator[Term]:
    """mean(x.flatten(2), 2) -> mean(x, (2, 3)).flatten(2), where `exposed` cannot move the view out of the way"""
    view = exposed(term.args[0])
    if not view.is_view or isinstance(view.args[0].op, Input):
        return
    (x,), (windows, _) = view.args, split(term, lambda *_: True)
    if isinstance(view.op, Permute):
        yield permute(pool(x, {view.op.order[dim]: window for dim, window in windows.items()}), view.op.order)
    elif isinstance(view.op, Reshape):
        moved, shape = Windows(), list(view.shape)
        for old, new in matching_dims(x.shape, view.shape):
            if len(old) == len(new) == 1 and new[0] in windows:
                moved[old[0]] = windows[new[0]]
            elif all(dim in windows and windows[dim].size == view.shape[dim] for dim in new):
                moved |= {dim: Window(0, x.shape[dim], 1, 1) for dim in old}
            else:
                continue
            for dim in new:
                shape[dim] = windows.pop(dim).outputs
        if moved:
            yield pool(reshape(pool(x, moved), shape), windows)


def merge_pools(term: Term) -> Iterator[Term]:
    """mean(avg_pool(x)) -> mean(x), where the windows of one follow each other without gap or overlap"""
    (inner,) = term.args
    if not isinstance(inner.op, Pool):
        return
    first = dict(inner.op.windows)
    moved, rest = split(
        term, lambda dim, then: dim not in first or then.size == 1 or first[dim].step == first[dim].size
    )
    for dim, then in moved.items():
        start, size, step, _ = first.get(dim, Window(0, 1, 1, 0))
        first[dim] = Window(start + then.start * step, size * then.size, step * then.step, then.outputs)
    if moved:
        yield pool(pool(inner.args[0], first), rest)


def pool_through_affine(term: Term) -> Iterator[Term]:
    """mean(a + b) -> mean(a) + mean(b), and mean(a * s) -> mean(a) * s along dimensions in which s is constant"""
    inner = exposed(term.args[0])
    factors = [1.0] if target(inner) in SUMS else [factor for _, factor in scalings(inner)]
    for factor in factors:
        moved, rest = split(term, lambda dim, _, factor=factor: is_constant(factor, dim))  # type: ignore[misc]
        if any(window.size > 1 for window in moved.values()):
            args = [arg if arg.dtype.is_floating_point else cast(arg, inner.dtype) for arg in inner.args]
            yield pool(pointwise(inner.op, [pool(arg, moved) for arg in args], inner.dtype), rest)


def slice_through_pointwise(term: Term) -> Iterator[Term]:
    """gelu(x)[:, -1] -> gelu(x[:, -1]). It passes a whole chain, since half of one would compute x twice."""
    inner = exposed(term.args[0])
    moved, rest = split(term, lambda _, window: window.size == 1)
    if not moved or not isinstance(inner.op, Pointwise):
        return

    @functools.cache
    def sliced(each: Term) -> Term:
        if isinstance(each.op, Pointwise):
            return pointwise(each.op, [sliced(arg) for arg in each.args], each.dtype)
        return pool(each, moved)

    yield pool(sliced(inner), rest)


def pool_into_product(term: Term) -> Iterator[Term]:
    """mean(x @ W, rows) -> mean(x, rows) @ W, and likewise for columns. Only a slice passes along a batch."""
    inner = exposed(term.args[0])
    if not isinstance(inner.op, Dot):
        return
    a, b = inner.args
    moved, rest = split(term, lambda dim, window: window.size == 1 or a.shape[dim] != b.shape[dim])
    if moved:
        yield pool(dot(pool(a, moved), pool(b, moved)), rest)

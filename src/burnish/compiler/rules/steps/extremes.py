"""The step that moves a maximum or minimum upstream."""

from collections.abc import Iterator

from burnish.compiler.rules.algebra import is_constant, slope
from burnish.compiler.rules.ops import Extreme, MaxPool, Pointwise
from burnish.compiler.rules.terms import Term, exposed, make, pointwise


def extreme_before_monotone(term: Term) -> Iterator[Term]:
    """max_pool(tanh(x)) -> tanh(max_pool(x)), and amax(b - x) -> b - amin(x) along dimensions in which b is constant"""
    op, inner = term.op, exposed(term.args[0])
    assert isinstance(op, Extreme | MaxPool)
    if not isinstance(inner.op, Pointwise):
        return
    varying = [index for index, arg in enumerate(inner.args) if not all(is_constant(arg, dim) for dim in op.dims)]
    if len(varying) != 1 or not (sign := slope(inner, varying[0])):
        return
    if sign < 0:
        if isinstance(op, MaxPool):
            return
        op = Extreme(op.dims, not op.largest)
    x = inner.args[varying[0]]
    shape = (term.shape[dim] if dim in op.dims else size for dim, size in enumerate(x.shape))
    moved = make(op, [x], shape, x.dtype)
    yield pointwise(inner.op, [moved if arg is x else arg for arg in inner.args], inner.dtype)

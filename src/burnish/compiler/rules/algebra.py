"""Which pointwise ops are affine or monotone."""

import math

import torch

from burnish.compiler.rules.ops import Pointwise
from burnish.compiler.rules.terms import CAST, Term

aten = torch.ops.aten

ADDITIONS = frozenset({aten.add.Tensor, aten.add.Scalar})
SUBTRACTIONS = frozenset({aten.sub.Tensor, aten.sub.Scalar})
MULTIPLICATIONS = frozenset({aten.mul.Tensor, aten.mul.Scalar})
DIVISIONS = frozenset({aten.div.Tensor, aten.div.Scalar})
SUMS = ADDITIONS | SUBTRACTIONS | {aten.neg.default, CAST}
"""Affine in all their operands at once."""
SCALINGS = MULTIPLICATIONS | DIVISIONS

CLAMPS = frozenset(
    {aten.relu.default, aten.clamp_min.default, aten.clamp_max.default, aten.maximum.default, aten.minimum.default}
)
RISING = CLAMPS | {
    getattr(aten, name).default for name in ("sigmoid", "tanh", "exp", "exp2", "expm1", "erf", "atan", "asinh", "sinh")
}
"""On the whole real line. `log` and `sqrt` are not here: a NaN from a negative element must reach the maximum."""


def target(term: Term) -> object:
    """The ATen op of a pointwise term with a floating result."""
    return term.op.target if isinstance(term.op, Pointwise) and term.dtype.is_floating_point else None


def scalings(term: Term) -> list[tuple[int, Term | float]]:
    """Each way to read a term as an operand times or over a factor: that operand's place in `args`, and the factor."""
    if not isinstance(term.op, Pointwise) or target(term) not in SCALINGS:
        return []
    first, second = term.op.filled(term.args)
    ways = [(0, second)] if isinstance(first, Term) else []
    if isinstance(second, Term) and target(term) in MULTIPLICATIONS:
        ways.append((len(term.args) - 1, first))
    return [(index, factor) for index, factor in ways if term.args[index].dtype.is_floating_point]


def is_constant(factor: Term | float, dim: int) -> bool:
    return not isinstance(factor, Term) or factor.shape[dim] == 1


def slope(term: Term, index: int) -> int:
    """1 if the term never falls as `args[index]` rises, -1 if it never rises, and 0 if that is not known."""
    op = target(term)
    if not isinstance(term.op, Pointwise) or term.op.keywords or not term.args[index].dtype.is_floating_point:
        return 0
    if op in SCALINGS:
        factor = dict(scalings(term)).get(index)
        return (factor > 0) - (factor < 0) if isinstance(factor, int | float) and math.isfinite(factor) else 0
    if op in SUBTRACTIONS | ADDITIONS and len(term.op.arguments) > 2:  # it has an `alpha`
        return 0
    if op in SUBTRACTIONS:
        return 1 if index == 0 and term.op.arguments[0] is ... else -1
    return -1 if op is aten.neg.default else int(op in SUMS or op in RISING)

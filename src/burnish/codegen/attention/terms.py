"""What becomes of a score before the softmax, as an expression that can be taken apart and written as Triton."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.codegen.attention.digits import Address
from burnish.codegen.pointwise import TRITON_DTYPES, literal
from burnish.codegen.rendering import Lines


@dataclass(frozen=True, eq=False)
class Term:
    op: str
    """A leaf: `score`, `constant`, `position`, `load` or `variable`. Or `sum`, `scale`, or the name of an ATen op."""
    form: str = ""
    """Triton, with `{0}` for the first operand."""
    operands: tuple["Term", ...] = ()
    dtype: torch.dtype = torch.float32
    """As it is held: float32 for all floats."""
    number: float = 0
    """A constant's value or a scale's factor."""
    address: Address = ()
    """A position's value, or where a load reads."""
    tensor: Node | None = None

    @functools.cached_property
    def parts(self) -> tuple["Term", ...]:
        """Itself and all that it is made of, operands first."""
        return (*dict.fromkeys(part for operand in self.operands for part in operand.parts), self)

    def leaves(self, *ops: str) -> list["Term"]:
        return [part for part in self.parts if part.op in ops]

    @property
    def is_scored(self) -> bool:
        return SCORE in self.parts


SCORE = Term("score", "scores")


def constant(number: float, dtype: torch.dtype = torch.float32) -> Term:
    if not dtype.is_floating_point:
        number = bool(number) if dtype is torch.bool else int(number)
    return Term("constant", f"tl.full([1, 1], {literal(number, dtype)}, {TRITON_DTYPES[dtype]})", (), dtype, number)


def scaled(term: Term, factor: float) -> Term:
    if term.op == "scale" and term.is_scored:
        term, factor = term.operands[0], factor * term.number
    if term.op == "constant":
        return constant(term.number * factor, term.dtype)
    return term if factor == 1 else Term("scale", f"{{0}} * {literal(factor, term.dtype)}", (term,), term.dtype, factor)


def summed(left: Term, right: Term) -> Term:
    if left.op == right.op == "constant":
        return constant(left.number + right.number, left.dtype)
    if is_zero(left) or is_zero(right):
        return right if is_zero(left) else left
    return Term("sum", "{0} + {1}", (left, right), left.dtype)


def chosen(condition: Term, then: Term, otherwise: Term) -> Term:
    return Term("where", "tl.where({0}, {1}, {2})", (condition, then, otherwise), then.dtype)


def is_zero(term: Term) -> bool:
    return term.op == "constant" and term.number == 0


def unscaled(term: Term) -> tuple[Term, float]:
    """A term and a positive factor. The factor can wait until the row's maximum has been subtracted."""
    return (term.operands[0], term.number) if term.op == "scale" and 0 < term.number < math.inf else (term, 1.0)


_WITHIN_OPERANDS = "abs clamp clamp_max clamp_min convert_element_type maximum minimum neg relu sum where"
_WITHIN_ONE = "cos erf sigmoid sin tanh"


def bound(term: Term, of_leaf: Callable[[Term], Term]) -> Term | None:
    """A bound on the magnitude, from those of the score and the loads. It is not finite if the term may be NaN.

    None if some op has no rule here.
    """
    bounds: dict[Term, Term | None] = {}
    for part in term.parts:
        known = [each for operand in part.operands if (each := bounds[operand])]
        if part.dtype is torch.bool:
            bounds[part] = constant(1)
        elif part.op in ("score", "load"):
            bounds[part] = of_leaf(part)
        else:
            bounds[part] = _bound(part, known) if len(known) == len(part.operands) else None
    return bounds[term]


def _bound(term: Term, operands: list[Term]) -> Term | None:
    if term.op == "constant":
        return constant(abs(term.number)) if math.isfinite(term.number) else None
    if term.op == "position":
        return constant(sum((digit.size - 1) * stride for digit, stride in term.address))
    if term.op == "scale":
        return scaled(operands[0], abs(term.number))
    if term.op == "mul":
        factor, other = sorted(operands, key=lambda each: each.op != "constant")
        return scaled(other, factor.number) if factor.op == "constant" else Term("mul", "{0} * {1}", (factor, other))
    if term.op == "div" and term.operands[1].op == "constant" and term.operands[1].number:
        return scaled(operands[0], 1 / abs(term.operands[1].number))
    if term.op in _WITHIN_ONE.split():
        return summed(scaled(operands[0], 0), constant(1))  # zero times infinity is NaN
    return functools.reduce(summed, operands) if term.op in _WITHIN_OPERANDS.split() else None


def fits_int32(term: Term) -> bool:
    """Whether its arithmetic on positions can be done in 32 bits, at twice the rate and in half the registers."""
    for part in term.parts:
        if part.dtype is torch.int64 and not part.leaves("score", "load"):
            largest = bound(part, lambda leaf: leaf)
            if largest is None or largest.number >= 2**31:
                return False
    return True


def write(term: Term, leaf: Callable[[Term], str]) -> list[str]:
    """The body of a function that returns the term. `leaf` gives the expression for a position or a load."""
    lines = Lines()

    @functools.cache
    def name(part: Term) -> str:
        if part.op in ("position", "load"):
            return lines.let(leaf(part))
        used = (name(each) if f"{{{index}}}" in part.form else "" for index, each in enumerate(part.operands))
        return lines.let(part.form.format(*used))

    result = name(term)
    return [*lines.text, f"return {result}"]

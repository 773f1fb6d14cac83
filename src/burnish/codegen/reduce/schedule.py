"""Orders a region's reductions and stores into the fewest sweeps along a row."""

from dataclasses import dataclass, field

import torch

from burnish.codegen.reduce.spec import Reduction
from burnish.codegen.reduce.values import Access, Pointwise, Statistic, Value
from burnish.core.graphs import arguments

aten = torch.ops.aten

STATES = {
    "sum": {"total": "0.0"},
    "max": {"peak": '-float("inf")'},
    "min": {"least": 'float("inf")'},
    "moments": {"count": "0.0", "mean": "0.0", "squares": "0.0"},
    "softmax": {"peak": '-float("inf")', "total": "0.0"},
}
"""The fields of each kind of fold, with their values for no elements. `folds.py.j2` has the functions."""


@dataclass(frozen=True)
class Fold:
    """A summary of elements, of which two can be joined."""

    kind: str
    operand: Value


@dataclass(frozen=True)
class Formula:
    """A statistic from a fold: `text` is a format string over the fold's fields, `n` and `other`."""

    fold: Fold
    text: str
    other: Value | None = None


@dataclass
class Sweep:
    folds: list[Fold] = field(default_factory=list)
    stores: list[tuple[Access, Value]] = field(default_factory=list)


class Schedule:
    """With `online`, a sum that waits for a maximum or a mean is rewritten so that it shares that one's sweep."""

    def __init__(self, reduction: Reduction, online: bool) -> None:
        values = _in_order([each for _, each in reduction.stores])
        statistics = [each for each in values if isinstance(each, Statistic)]
        rewritten = {each: formula for each in statistics if online and (formula := _online(each))}
        shared = {formula.fold for formula in rewritten.values()}
        self.formulas = {each: rewritten.get(each) or _direct(each, shared) for each in statistics}
        self.row_stores = [(access, each) for access, each in reduction.stores if not access.col]
        self.sweeps: list[Sweep] = []

        waits: dict[Value, int] = {}  # the sweeps that must have ended before a value is known
        for each in values:
            if not isinstance(each, Statistic):
                waits[each] = max((waits[operand] for operand in each.operands), default=0)
                continue
            formula = self.formulas[each]
            start = waits[formula.fold.operand]
            waits[each] = max(start + 1, waits[formula.other] if formula.other else 0)
            if formula.fold not in self._sweep(start).folds:
                self._sweep(start).folds.append(formula.fold)
        for access, each in reduction.stores:
            if access.col:
                self._sweep(waits[each]).stores.append((access, each))

    @property
    def folds(self) -> list[Fold]:
        return [fold for sweep in self.sweeps for fold in sweep.folds]

    def _sweep(self, index: int) -> Sweep:
        self.sweeps += [Sweep() for _ in range(len(self.sweeps), index + 1)]
        return self.sweeps[index]


def _in_order(results: list[Value]) -> list[Value]:
    """All that `results` need, each after its operands."""
    found: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in found:
            for operand in value.operands:
                visit(operand)
            found[value] = None

    for result in results:
        visit(result)
    return list(found)


def _direct(statistic: Statistic, shared: set[Fold]) -> Formula:
    (x,) = statistic.operands
    kind, text = {
        "sum": ("sum", "{total}"),
        "mean": ("sum", "tl.div_rn({total}, {n})"),
        "max": ("softmax" if Fold("softmax", x) in shared else "max", "{peak}"),
        "min": ("min", "{least}"),
        "var": ("moments", f"tl.div_rn({{squares}}, {{n}} - {float(statistic.correction)})"),
        # The mean of `var_mean` is a running one in eager, which an infinite element turns into NaN.
        "centre": ("moments", "tl.where({squares} == {squares}, {mean}, {squares})"),
    }[statistic.kind]
    return Formula(Fold(kind, x), text.replace(" - 0.0", ""))


def _online(statistic: Statistic) -> Formula | None:
    """Σ exp(x - c) = exp(max - c) Σ exp(x - max) for any c of the row, and Σ (x - mean)² is Welford's sum."""
    (term,) = statistic.operands
    if statistic.kind not in ("sum", "mean") or not isinstance(term, Pointwise) or len(set(term.operands)) != 1:
        return None
    difference = term.operands[0]
    if not isinstance(difference, Pointwise) or difference.node.target is not aten.sub.Tensor:
        return None
    if len(difference.operands) != 2 or arguments(difference.node)["alpha"] != 1:
        return None
    x, shift = difference.operands
    if not x.varies or shift.varies:
        return None
    scaled = "{}" if statistic.kind == "sum" else "tl.div_rn({}, {{n}})"
    if term.node.target is aten.exp.default:
        return Formula(Fold("softmax", x), scaled.format("{total} * libdevice.exp({peak} - {other})"), shift)
    if _is_square(term) and isinstance(shift, Statistic) and shift.kind == "mean" and shift.operands == (x,):
        return Formula(Fold("moments", x), scaled.format("{squares}"))
    return None


def _is_square(term: Pointwise) -> bool:
    node = term.node
    if node.target is aten.pow.Tensor_Scalar:
        return bool(node.args[1] == 2)
    return node.target is aten.mul.Tensor and node.args[0] is node.args[1]

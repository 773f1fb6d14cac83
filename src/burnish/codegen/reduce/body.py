"""Writes the lines that compute a region's values inside one Triton function.

Values are written on demand. One that is the same along a row goes before the loop over columns, so it is computed
once. The lines use the constants and helpers of `module.py.j2`.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from burnish.codegen import pointwise
from burnish.codegen.reduce.schedule import Fold, Schedule
from burnish.codegen.reduce.spec import Reduction
from burnish.codegen.reduce.values import Access, Constant, Load, Pick, Pointwise, Statistic, Term, Value

Fields = dict[str, str]
"""The variable that holds each field of a fold."""


@dataclass
class Columns:
    """Some columns of the program's rows, and what has been computed at them."""

    index: str
    mask: str | None
    lines: list[str]
    load_policy: str | None = None
    store_policy: str | None = None
    names: dict[Value, str] = field(default_factory=dict)


class Body:
    def __init__(
        self, reduction: Reduction, schedule: Schedule, row_mask: str | None, fetch: Callable[[Fold], Fields]
    ) -> None:
        """`fetch` writes the lines that get a fold's result from another program."""
        self.lines: list[str] = []
        self.folded: dict[Fold, Fields] = {}
        self._reduction, self._schedule, self._row_mask, self._fetch = reduction, schedule, row_mask, fetch
        self._whole_row = Columns("", None, self.lines)
        self._numbers = itertools.count()

    def name(self, value: Value, at: Columns | None = None) -> str:
        """The variable that holds `value`."""
        at = at if at and value.varies else self._whole_row
        if value not in at.names:
            stem, expression = self._expression(value, at)
            at.names[value] = f"{stem}_{next(self._numbers)}"
            at.lines.append(f"{at.names[value]} = {expression}")
        return at.names[value]

    def store(self, access: Access, value: Value, at: Columns | None = None) -> None:
        at = at or self._whole_row
        result = f"{self.name(value, at)}.to({pointwise.TRITON_DTYPES[access.dtype]})"
        address = self._address(access, at) + ("" if access.row or access.col else " + row")
        at.lines.append(f"tl.store({address}, {result}{self._options(access, at, at.store_policy)})")

    def _expression(self, value: Value, at: Columns) -> tuple[str, str]:
        match value:
            case Load(access=access):
                load = f"tl.load({self._address(access, at)}{self._options(access, at, at.load_policy)})"
                return access.tensor, pointwise.widened(load, access.dtype)
            case Constant(number=number, dtype=dtype):
                held_as = pointwise.TRITON_DTYPES[torch.float32 if dtype.is_floating_point else dtype]
                return "constant", f"tl.full((1, 1), {pointwise.literal(number, dtype)}, {held_as})"
            case Pointwise(node=node):
                names = {old: self.name(new, at) for old, new in zip(node.all_input_nodes, value.operands, strict=True)}
                stem = str(node.target).split(".")[1].replace("convert_element_type", "cast")
                return stem, pointwise.translate(node, names, self._reduction.precision)
            case Statistic():
                formula = self._schedule.formulas[value]
                other = self.name(formula.other) if formula.other else None
                if formula.fold not in self.folded:
                    self.folded[formula.fold] = self._fetch(formula.fold)
                n = float(self._reduction.cols)
                return value.kind, formula.text.format(**self.folded[formula.fold], n=n, other=other)
        assert isinstance(value, Pick)
        return "picked", self._picked(*value.operands)

    def _picked(self, source: Value, column: Value) -> str:
        """Computes `source` again at one column, which needs no sweep. An index out of range gives NaN."""
        index, mask = self.name(column), f"in_range_{next(self._numbers)}"
        self.lines.append(f"{mask} = ({index} >= 0) & ({index} < N_COLS)")
        return f'tl.where({mask}, {self.name(source, Columns(index, mask, self.lines))}, float("nan"))'

    def _address(self, access: Access, at: Columns) -> str:
        row = _offset(access.row, "row", self._reduction.rows)
        col = _offset(access.col, at.index, self._reduction.cols)
        return " + ".join(filter(None, [f"{access.tensor}_ptr", row, col]))

    def _options(self, access: Access, at: Columns, policy: str | None) -> str:
        mask = " & ".join(filter(None, [self._row_mask if access.row else None, at.mask if access.col else None]))
        options = f", mask={mask}" if mask else ""
        return options + (f', eviction_policy="{policy}"' if policy and access.is_full else "")


def _offset(terms: Sequence[Term], index: str, count: int) -> str:
    """Indices are divided in 32 bits, which is far cheaper, and widened only where their offset needs it."""
    is_wide = sum((term.size - 1) * term.stride for term in terms) >= 2**31
    parts = []
    for term in terms:
        digit = index if term.divisor == 1 else f"{index} // {term.divisor}"
        digit += "" if term.divisor * term.size == count else f" % {term.size}"
        if is_wide:
            digit = f"{digit if digit == index else f'({digit})'}.to(tl.int64)"
        parts.append(digit if term.stride == 1 else f"{digit} * {term.stride}")
    return f"({' + '.join(parts)})" if len(parts) > 1 else "".join(parts)

"""Writes the Triton functions that walk along rows and merge their parts."""

from collections.abc import Sequence

from burnish.codegen.reduce.body import Body, Columns, Fields
from burnish.codegen.reduce.schedule import STATES, Fold, Schedule, Sweep
from burnish.codegen.reduce.spec import Reduction
from burnish.codegen.reduce.tiling import Tiling


class Function:
    """The lines of one function, in which `tile` numbers the program's rows and `part` its share of their columns."""

    def __init__(self, reduction: Reduction, schedule: Schedule, tiling: Tiling) -> None:
        self._reduction, self._schedule, self._tiling = reduction, schedule, tiling
        self._body = Body(reduction, schedule, "row_mask" if reduction.rows % tiling.rows else None, self._fetch)
        self._lines = self._body.lines
        self._wait: str | None = None
        self._lines.append("row = tile * ROWS + row_lanes()")
        if reduction.rows % tiling.rows:
            self._lines.append("row_mask = row < N_ROWS")
        if tiling.shares_rows:
            self._lines.append("slots = partials_ptr + tile * FIELDS * FIELD_PITCH + row_lanes()")

    def whole_rows(self) -> list[str]:
        """All the sweeps, for a program that has its rows to itself."""
        held = self._columns("0", self._lines) if self._tiling.form == "resident" else None
        for index in range(len(self._schedule.sweeps)):
            self._sweep(index, "0", f"{float(self._reduction.cols)}", held)
        self._store_rows()
        return self._lines

    def part(self, index: int) -> list[str]:
        """One sweep over one part, which leaves its folds in the part's slot."""
        if self._tiling.form == "relay" and index:
            self._wait = f"wait_for_merge(arrivals_ptr + {index - 1} * TILES + tile)"
        self._lines.append("first = part * (STEPS * COLS)")
        self._sweep(index, "first", "tl.minimum(N_COLS - first, STEPS * COLS).to(tl.float32)")
        self._publish(self._schedule.sweeps[index].folds, "part")
        return self._lines

    def merge(self, index: int) -> list[str]:
        """Joins the parts' folds in a fixed order. The last merge also stores what there is one of in a row."""
        folds = self._schedule.sweeps[index].folds
        loop = ["part = start + col_lanes(MERGED)"]
        for fold in folds:
            self._start(fold, "MERGED")
            for field, empty in STATES[fold.kind].items():
                address = self._slot(fold, field, "part")
                loop.append(f'{field} = tl.load({address}, mask=part < PARTS, other={empty}, cache_modifier=".cg")')
            loop.append(self._join(fold, _packed(list(STATES[fold.kind]))))
        self._loop("for start in range(0, PARTS, MERGED):", loop)
        for fold in folds:
            self._collapse(fold, self._lanes(fold), f"{float(self._reduction.cols)}")
        if index + 1 < len(self._schedule.sweeps):
            self._publish(folds, "PARTS")
        if not any(later.folds for later in self._schedule.sweeps[index + 1 :]):
            self._store_rows()
        return self._lines

    def _sweep(self, index: int, first: str, count: str, held: Columns | None = None) -> None:
        sweep, tiling = self._schedule.sweeps[index], self._tiling
        if tiling.steps == 1:
            at = held or self._columns(first, self._lines, index)
            for fold, lifted in self._visit(sweep, at):
                self._collapse(fold, lifted, count)
            return
        # Every other sweep walks backwards, and so begins with what the one before left in the cache.
        step = "(STEPS - 1 - step)" if index % 2 else "step"
        at = self._columns(f"{first} + {step} * COLS", [], index)
        for fold, lifted in self._visit(sweep, at):
            at.lines.append(self._join(fold, lifted))
            self._start(fold, "COLS", counted="COLS" if at.mask else "1")
        self._loop(f"for step in tl.range(STEPS, num_stages={tiling.stages}):", at.lines)
        for fold in sweep.folds:
            self._collapse(fold, self._lanes(fold), count)

    def _columns(self, first: str, lines: list[str], sweep: int | None = None) -> Columns:
        """The block of columns from `first` on. What a later `sweep` will read again is kept in the cache."""
        is_ragged = self._reduction.cols % (self._tiling.steps * self._tiling.cols) != 0
        lines.append("col = " + f"{first} + col_lanes(COLS)".removeprefix("0 + "))
        if is_ragged:
            lines.append("col_mask = col < N_COLS")
        at = Columns("col", "col_mask" if is_ragged else None, lines)
        if sweep is not None:
            at.load_policy = "evict_last" if sweep + 1 < len(self._schedule.sweeps) else "evict_first"
            at.store_policy = "evict_first" if self._tiling.form == "relay" else None
        return at

    def _visit(self, sweep: Sweep, at: Columns) -> list[tuple[Fold, str]]:
        """Writes a sweep's stores at some columns, and returns each of its folds of the single elements there."""
        for access, value in sweep.stores:
            self._body.store(access, value, at)
        lifted = []
        for fold in sweep.folds:
            operand = self._body.name(fold.operand, at)
            operand = operand if fold.operand.varies else f"tl.broadcast_to({operand}, lanes(0.0, ROWS, COLS).shape)"
            lifted.append((fold, f"{fold.kind}_of({operand}, {at.mask or True})"))
        return lifted

    def _start(self, fold: Fold, width: str, counted: str | None = None) -> None:
        """An empty fold in every lane. Rows count their elements alike, and so do columns that are never masked."""
        fields = [
            f"lanes({empty}, 1, {counted})" if counted and field == "count" else f"lanes({empty}, ROWS, {width})"
            for field, empty in STATES[fold.kind].items()
        ]
        self._lines.append(f"{self._lanes(fold)} = {_packed(fields)}")

    def _join(self, fold: Fold, other: str) -> str:
        return f"{self._lanes(fold)} = {fold.kind}_join({self._lanes(fold)}, {other})"

    def _collapse(self, fold: Fold, lanes: str, count: str) -> None:
        self._body.folded[fold] = fields = self._fields(fold)
        operands = f"{lanes}, {count}" if "count" in fields else lanes
        self._lines.append(f"{', '.join(fields.values())} = {fold.kind}_collapse({operands})")

    def _publish(self, folds: Sequence[Fold], slot: str) -> None:
        for fold in folds:
            for field, name in self._fields(fold).items():
                self._lines.append(f"tl.store({self._slot(fold, field, slot)}, {name})")

    def _fetch(self, fold: Fold) -> Fields:
        """A merged fold, read past L1. The wait for it comes this late so that the part's loads are under way."""
        if self._wait:
            self._lines.append(self._wait)
            self._wait = None
        for field, name in self._fields(fold).items():
            self._lines.append(f'{name} = tl.load({self._slot(fold, field, "PARTS")}, cache_modifier=".cg")')
        return self._fields(fold)

    def _store_rows(self) -> None:
        for access, value in self._schedule.row_stores:
            self._body.store(access, value)

    def _loop(self, header: str, lines: Sequence[str]) -> None:
        self._lines += [header, *(f"    {line}" for line in lines)]

    def _lanes(self, fold: Fold) -> str:
        return f"lanes{self._schedule.folds.index(fold)}"

    def _fields(self, fold: Fold) -> Fields:
        return {field: f"{field}{self._schedule.folds.index(fold)}" for field in STATES[fold.kind]}

    def _slot(self, fold: Fold, field: str, part: str) -> str:
        fields = [(each, name) for each in self._schedule.folds for name in STATES[each.kind]]
        return f"slots + {fields.index((fold, field))} * FIELD_PITCH + {part} * ROWS"


def _packed(fields: Sequence[str]) -> str:
    return fields[0] if len(fields) == 1 else f"({', '.join(fields)})"

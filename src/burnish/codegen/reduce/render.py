"""Fills the reduction templates. The result is a module that needs only torch and triton."""

from burnish.codegen.reduce.schedule import STATES, Schedule
from burnish.codegen.reduce.spec import Reduction
from burnish.codegen.reduce.sweeps import Function
from burnish.codegen.reduce.tiling import Tiling
from burnish.codegen.rendering import environment
from burnish.codegen.sizes import next_power_of_2
from burnish.core.device import Card

MERGE_BLOCK = 1024  # partial results joined at once: few enough to need no more registers than a sweep

# A relay's next sweep trails by a row and by this many programs for each SM. They cover the merge and the
# stragglers, so that it seldom waits, and all that they read must stay in L2 meanwhile.
RELAY_SLACK = 1

_TEMPLATES = environment("burnish.codegen.reduce")


def render(reduction: Reduction, tiling: Tiling, card: Card) -> str:
    schedule = Schedule(reduction, online=tiling.form != "resident")
    tiles, parts = tiling.tiles(reduction), tiling.parts(reduction)
    fields = sum(len(STATES[fold.kind]) for fold in schedule.folds)
    partials = tiles * fields * (parts + 1) * tiling.rows if tiling.shares_rows else 0
    inputs = [f"in{index}" for index in range(len(reduction.inputs))]
    outputs = [f"out{index}" for index in range(len(reduction.outputs))]
    tensors = [*inputs, *outputs, *(["partials", "arrivals"] if tiling.shares_rows else [])]
    return _TEMPLATES.get_template("module.py.j2").render(
        reduction=reduction,
        tiling=tiling,
        sweeps=schedule.sweeps,
        kinds={fold.kind for fold in schedule.folds},
        function=lambda: Function(reduction, schedule, tiling),
        tiles=tiles,
        parts=parts,
        fields=fields,
        partials=partials,
        merged=min(next_power_of_2(parts), max(1, MERGE_BLOCK // tiling.rows)),
        lag=parts + RELAY_SLACK * card.processors,
        wide=max(tiles * tiling.rows, parts * tiling.steps * tiling.cols, partials) >= 2**31,
        inputs=inputs,
        outputs=outputs,
        tensors=", ".join(tensors),
        pointers=", ".join(f"{tensor}_ptr" for tensor in tensors),
    )

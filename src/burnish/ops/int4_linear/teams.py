"""Launches `teams.cu`. The layer alone decides how K is sliced, so a row's bits do not depend on its batch."""

import functools
import math

import torch
from torch import Tensor

from burnish.codegen import triton_api
from burnish.codegen.sizes import cdiv, most_shared_bytes
from burnish.ops.cuda_source import CudaSource
from burnish.ops.four_bit.products import HEADERS, aligned, count_rows
from burnish.ops.int4_linear.reference import ZERO_OFFSETS, inputs_in_group

_SOURCE = CudaSource.read("burnish.ops", *HEADERS, "int4_linear/subnormal.cuh", "int4_linear/teams.cu")
_STEP, _MOST_SLICES = 128, 32
_BLOCK_COLUMNS = 512  # of all of a block's teams together: a stage of theirs has 32 KB of codes
_PROCESSORS = 132  # an H100's. Being fixed, it gives every card the same order of sums
_LONG_SLICE = 16  # steps, from which a wider block saves more in loads of x than its further splits cost


def multiply(
    stages: int, saves: bool, x: Tensor, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: None, format: str,
    group_size: int, bias: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    rows, inputs, outputs = count_rows(x), x.shape[-1], scales.shape[1]
    tokens = 4 if rows <= 4 else 8 if rows <= 8 else 16
    plan = _plan(stages, triton_api.target_arch(), tokens, inputs, outputs, format, group_size, scales.itemsize)
    columns, teams, splits = plan["COLUMNS"], plan["TEAMS"], plan["SPLITS"]
    blocks = cdiv(rows, tokens) * cdiv(outputs, columns) * splits
    out = x.new_empty(*x.shape[:-1], outputs)
    workspace = x.new_empty(blocks * (tokens * columns + 2), dtype=torch.float32) if splits > 1 else None
    _SOURCE.launch(
        "int4_teams", blocks, teams * columns,
        aligned(x), aligned(bias), out, workspace, rows, *map(aligned, (qweight, qzeros, scales)), ZERO_OFFSETS[format],
        shared_bytes=teams * plan["STAGES"] * plan["STAGE_BYTES"], Real=x.dtype, Scale=scales.dtype, **plan,
    )  # fmt: skip
    return [out]


FORWARDS = {"teams": functools.partial(multiply, 4), "teams-3-stages": functools.partial(multiply, 3)}


@functools.cache
def _plan(
    stages: int, arch: int, tokens: int, inputs: int, outputs: int, format: str, group_size: int, scale_bytes: int
) -> dict[str, int]:
    """The kernel's constants."""
    steps, group, is_awq = cdiv(inputs, _STEP), inputs_in_group(group_size, inputs), format == "awq"
    slices, span = _slices(steps, outputs, is_awq), math.gcd(_STEP, inputs, group)
    # A narrow block needs no split. But it loads x for fewer columns, and in AWQ it reads too little of each row.
    most = 16 if tokens == 4 and not is_awq else 4
    if most % slices:
        most = 2 if steps >= _LONG_SLICE * slices else 4
    teams = math.gcd(slices, most)
    columns = _BLOCK_COLUMNS // teams

    scaling_bytes = _STEP // span * (columns * scale_bytes + columns // 2)
    stage_bytes = _STEP * (columns // 2 + 2 * tokens) + 128 * cdiv(scaling_bytes, 128)
    room = most_shared_bytes(arch) // stage_bytes
    while room < 2 * teams:
        teams //= 2
    return {
        "N": outputs, "K": inputs, "AWQ": is_awq, "GROUP": group, "SPAN": span, "TOKENS": tokens, "COLUMNS": columns,
        "TEAMS": teams, "SPLITS": slices // teams, "STAGES": min(stages, room // teams), "STAGE_BYTES": stage_bytes,
    }  # fmt: skip


def _slices(steps: int, outputs: int, is_awq: bool) -> int:
    def busiest_processor(slices: int) -> int:
        """In steps. A block pays two to fill its rings, and summing the parts of several takes two."""
        teams = math.gcd(slices, 4 if is_awq else 16)
        blocks = cdiv(outputs * teams, _BLOCK_COLUMNS) * slices // teams
        return cdiv(blocks, _PROCESSORS) * (cdiv(steps, slices) + 2) + 2 * (slices > teams)

    return min(range(2, _MOST_SLICES + 1, 2), key=busiest_processor)

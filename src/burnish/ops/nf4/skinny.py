"""Launches `skinny.cuh`, the product for few rows."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from burnish.codegen import triton_api
from burnish.codegen.sizes import cdiv, most_shared_bytes
from burnish.ops.cuda_source import CudaSource
from burnish.ops.four_bit.products import HEADERS, aligned, count_rows

_SOURCE = CudaSource.read(
    "burnish.ops", "four_bit/eights.cuh", "nf4/layout.cuh", *HEADERS, "nf4/skinny.cuh", "nf4/product.cu"
)
_STEP, _MOST_SPLITS = 256, 16
_TABLE_BYTES = 256 * (128 + 4)  # for each byte, its two levels in every bank, and its entry of the nested map
_PROCESSORS = 132  # an H100's. Being fixed, it gives every card the same order of sums


def multiply(
    columns: int, saves: bool, x: Tensor, weight: Tensor, absmax: Tensor, outputs: int, blocksize: int, *rest: Any
) -> list[Tensor]:
    (*nested, bias), rows, inputs = rest, count_rows(x), x.shape[-1]
    tokens, span = 8 if rows <= 8 else 16, math.gcd(64, inputs, blocksize)
    splits = _splits(cdiv(outputs, columns), cdiv(inputs, _STEP))
    blocks = cdiv(rows, tokens) * cdiv(outputs, columns) * splits

    stage_bytes = _STEP * (columns // 2 + tokens * 2)
    fixed_bytes = _TABLE_BYTES + 2 * 4 * (columns + 8) * (_STEP // span)  # with the scales of two steps
    stages = 3 if fixed_bytes + 3 * stage_bytes <= most_shared_bytes(triton_api.target_arch()) else 2

    out = x.new_empty(*x.shape[:-1], outputs)
    workspace = x.new_empty(blocks * (tokens * columns + 2), dtype=torch.float32) if splits > 1 else None
    _SOURCE.launch(
        "nf4_product", blocks, 2 * columns,
        aligned(x), aligned(bias), out, workspace, rows, splits, *map(aligned, (weight, absmax, *nested)),
        shared_bytes=fixed_bytes + stages * stage_bytes, Real=x.dtype, N=outputs, K=inputs, TOKENS=tokens,
        COLUMNS=columns, SPAN=span, STAGES=stages, MOST_SPLITS=_MOST_SPLITS, BLOCK=blocksize,
        NESTED=absmax.dtype is torch.uint8,
    )  # fmt: skip
    return [out]


@functools.cache
def _splits(tiles: int, steps: int) -> int:
    """Into how many shares K is cut. The rows have no say, so a row's bits do not depend on its batch."""

    def busiest_processor(splits: int) -> float:
        """In steps. A block pays one to start and one to leave its part, and summing the parts takes one."""
        blocks = max(cdiv(tiles * splits, _PROCESSORS), 1.25)  # a lone block hides less latency
        return blocks * (cdiv(steps, splits) + 1 + (splits > 1)) + (splits > 1)

    return min(range(1, min(steps, _MOST_SPLITS) + 1), key=busiest_processor)

"""A product on the tensor cores in which every output sees the same instructions, whatever the batch.

K is never split, and the tiles of all tilings are equally deep. The weight is the instruction's left operand, so a
small batch only narrows the instruction. As the left operand it would get another one: Hopper's needs 64 rows.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.ops.reproducible_linear.transpose import contiguous_copy
from burnish.ops.tile_math import product

_GROUP = tl.constexpr(8)  # tiles of rows that run together, so that both operands are found in L2


@triton.jit(do_not_specialize=["rows"])
def invariant_linear(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    rows,
    columns,
    depth,
    x_stride,
    weight_stride,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    in_group = _GROUP * tl.cdiv(columns, COLUMNS)
    first, place = tl.program_id(0) // in_group * _GROUP, tl.program_id(0) % in_group
    group = tl.minimum(tl.cdiv(rows, ROWS) - first, _GROUP)
    row = (first + place % group).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    column = (place // group).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    k = tl.arange(0, DEPTH)
    xs, weights = x_ptr + row * x_stride + k[:, None], weight_ptr + column * weight_stride + k[None, :]

    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, depth, DEPTH):
        weight = tl.load(weights, (column < columns) & (k[None, :] < depth - start), 0.0)
        x = tl.load(xs, (row < rows) & (k[:, None] < depth - start), 0.0)
        if x.dtype == weight.dtype:
            sums = product(weight, x, sums)
        else:
            sums = product(weight.to(tl.float32), x.to(tl.float32), sums)
        xs += DEPTH
        weights += DEPTH

    if bias_ptr is not None:
        sums += tl.load(bias_ptr + column, column < columns, 0.0).to(tl.float32)
    tl.store(out_ptr + row * columns + column, sums, (row < rows) & (column < columns))


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return f"tensor_core_{self.rows}x{self.columns}"

    def fits(self, x: Tensor, weight: Tensor) -> bool:
        """Three TF32 products need a second set of sums, for which the larger tiles have no registers."""
        return _is_narrow(x, weight) or self.rows <= 64

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        x, weight = (each if each.stride(1) == 1 else contiguous_copy(each) for each in (x, weight))
        (rows, depth), columns = x.shape, weight.shape[0]
        out = x.new_empty(rows, columns, dtype=dtype)
        invariant_linear[(cdiv(rows, self.rows) * cdiv(columns, self.columns),)](
            *(x, weight, bias, out, rows, columns, depth, x.stride(0), weight.stride(0)),
            ROWS=self.rows,
            COLUMNS=self.columns,
            DEPTH=64 if _is_narrow(x, weight) else 32,
            num_warps=self.warps,
            num_stages=self.stages,
        )
        return out


# With K in one piece, a small batch leaves one program on each processor at most, which must look far ahead.
TILINGS = (Tiling(16, 64, 4, 8), Tiling(64, 64, 4, 5), Tiling(128, 128, 8, 3), Tiling(256, 128, 8, 3))


def choose(x: Tensor, weight: Tensor, rows: int) -> Tiling:
    """The largest tile of which there are about as many as processors."""
    fitting = [each for each in TILINGS[2:] if each.fits(x, weight) and each.rows <= rows]
    filling = [each for each in fitting if cdiv(rows, each.rows) * cdiv(weight.shape[0], each.columns) >= 100]
    return filling[-1] if filling else TILINGS[rows > TILINGS[0].rows]


def _is_narrow(x: Tensor, weight: Tensor) -> bool:
    return x.dtype is weight.dtype and x.itemsize == 2

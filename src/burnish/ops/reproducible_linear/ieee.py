"""Launches `ieee.cu`. Every tiling gives the same bits."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.core.tensors import ALIGNMENT_BYTES
from burnish.ops.cuda_source import CudaSource
from burnish.ops.reproducible_linear.reference import CHAINS, RUN
from burnish.ops.reproducible_linear.transpose import contiguous_copy

_SOURCE = CudaSource.read("burnish.ops.reproducible_linear", "ieee.cu")
_SHARED_BYTES = 96 << 10  # which every card from sm_80 on has for a block


@dataclass(frozen=True)
class Tiling:
    warp_rows: int
    warp_columns: int
    down: int
    """Warps, as is `across`."""
    across: int
    most_stages: int

    @property
    def rows(self) -> int:
        return self.warp_rows * self.down

    @property
    def columns(self) -> int:
        return self.warp_columns * self.across

    @property
    def name(self) -> str:
        return f"ieee_{self.rows}x{self.columns}"

    def fits(self, x: Tensor, weight: Tensor) -> bool:
        return 2 * self._stage_bytes(x, weight) <= _SHARED_BYTES

    def _stage_bytes(self, x: Tensor, weight: Tensor) -> int:
        return CHAINS * RUN * (self.rows * x.itemsize + self.columns * weight.itemsize)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        x, weight = _in_aligned_runs(x), _in_aligned_runs(weight)
        (rows, depth), columns = x.shape, weight.shape[0]
        out = x.new_empty(rows, columns, dtype=dtype)
        stage_bytes = self._stage_bytes(x, weight)
        stages = min(self.most_stages, _SHARED_BYTES // stage_bytes)
        _SOURCE.launch(
            "ieee_linear",
            cdiv(rows, self.rows) * cdiv(columns, self.columns),
            CHAINS * self.down * self.across,
            *(x, weight, bias, out, rows, columns, depth, x.stride(0), weight.stride(0)),
            shared_bytes=stages * stage_bytes,
            X=x.dtype,
            Weight=weight.dtype,
            Bias=(weight if bias is None else bias).dtype,
            Out=dtype,
            WARP_ROWS=self.warp_rows,
            WARP_COLUMNS=self.warp_columns,
            DOWN=self.down,
            ACROSS=self.across,
            STAGES=stages,
        )
        return out


# Up to 4 rows memory is the limit, so blocks are small and look far ahead. From 16 on it is the FMAs, so a warp takes
# 8 columns, which spreads the cost of widening x, and a block 32, which spreads that of reading x from L2.
TILINGS = (
    Tiling(1, 2, 1, 4, 6),
    Tiling(4, 4, 1, 4, 4),
    Tiling(8, 4, 1, 4, 4),
    Tiling(8, 8, 2, 4, 4),
    Tiling(16, 8, 2, 4, 3),
)


def choose(x: Tensor, weight: Tensor, rows: int) -> Tiling:
    """The first that holds all rows, or else the tallest."""
    fitting = [each for each in TILINGS if each.fits(x, weight)]
    return next((each for each in fitting if each.rows >= rows), fitting[-1])


def _in_aligned_runs(lines: Tensor) -> Tensor:
    """The tensor, or a copy. The zeros that fill its last run change no sum."""
    if missing := -lines.shape[1] % RUN:
        lines = F.pad(lines, (0, missing))
    is_aligned = (lines.data_ptr() | lines.stride(0) * lines.itemsize) % ALIGNMENT_BYTES == 0
    return lines if is_aligned and lines.stride(1) == 1 else contiguous_copy(lines)

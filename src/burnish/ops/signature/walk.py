"""The design that is parallel over words: its tiles and shared memory. The kernels are in `walk.cu`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.ops.cuda_source import Constant, CudaSource
from burnish.ops.declaration import Kernel
from burnish.ops.signature.passes import LANES, Grid, kernel, window_count

_MOST_CHANNELS = 256  # at which one step's shares of the gradient, in float64, take 72 KB of shared memory
_MOST_DEPTH = 12  # Horner's rule is unrolled, and its depth^2 terms outgrow the registers
LIMITS = f"{_MOST_CHANNELS} channels, depth {_MOST_DEPTH}"

_REGISTERS = 220  # of a thread's 255, that its tile may take in the backward. Addresses and counters take the rest
_ROW_BYTES = 128  # of a tile. The backward holds a row three times: a gradient, the increments and their gradient
_STAGED_BYTES = 4096  # with the shares, a warp takes about 20 KB, so that a processor has room for 11
_SHARES_BYTES = 16896
_BUSY_WARPS = 528  # one for each scheduler of an H100's 132 processors

_SOURCE = CudaSource.read(__package__, "tile.cuh", "walk.cu")


@dataclass(frozen=True)
class _Tiling:
    """How a signature is shared among threads."""

    rows: int
    columns: int
    tiles: int

    @classmethod
    def of(cls, is_tall: bool, path: Tensor, depth: int, words: Tensor | None) -> "_Tiling":
        if words is not None:
            return cls(1, 1, words.shape[0])
        channels = path.shape[2]
        column_tiles = cdiv(channels * path.itemsize, _ROW_BYTES)
        columns = cdiv(channels, column_tiles)

        def fits(rows: int) -> bool:
            values = rows * columns + 4 * rows + 2 * columns + 8 * depth
            return channels % rows == 0 and values * path.itemsize <= 4 * _REGISTERS

        rows = (
            max(filter(fits, range(1, channels + 1)), default=1) if is_tall and depth > 1 and column_tiles == 1 else 1
        )
        return cls(rows, columns, channels ** (depth - 1) // rows * column_tiles)

    def warps(self, windows: Tensor | None) -> int:
        """For each path."""
        return cdiv(self.tiles, LANES) * window_count(windows)


def _grid(is_tall: bool, is_backward: bool, path: Tensor, depth: int, words: Tensor | None, *_: Any) -> Grid:
    channels, size, tiling = path.shape[2], path.itemsize, _Tiling.of(is_tall, path, depth, words)
    letters = max(channels + 1, cdiv(channels, tiling.columns) * tiling.columns)  # with the blank
    pitch = cdiv(letters * size, 16) * 16 // size  # for 128-bit loads
    staged, step_shares = max(8, _STAGED_BYTES // (pitch * size)), pitch * (LANES + 1)
    summed = max(1, _SHARES_BYTES // (step_shares * size))
    if is_backward:
        name, shared = "signature_backward", staged * pitch + summed * step_shares
    else:
        name, shared = "signature_forward", max(staged * pitch, LANES * (tiling.rows * tiling.columns | 1))
    constants: dict[str, Constant] = {
        "ROWS": tiling.rows, "COLUMNS": tiling.columns, "PITCH": pitch, "STAGED": staged, "SUMMED": summed,
    }  # fmt: skip
    return Grid(_SOURCE, name, tiling.tiles, tiling.warps(None), LANES, shared * size, constants)


def _declines(path: Tensor, depth: int, words: Tensor | None, windows: Tensor | None, *_: Any) -> str | None:
    if path.shape[2] > _MOST_CHANNELS:
        return f"the path has {path.shape[2]} channels, and the kernels take {_MOST_CHANNELS}"
    if depth > _MOST_DEPTH:
        return f"the depth is {depth}, and the kernels take {_MOST_DEPTH}"
    tiling = _Tiling.of(False, path, depth, words)
    if max(tiling.tiles, path.shape[0] * tiling.warps(windows)) >= 2**31:
        return "the output needs a grid of 2^31 blocks, or as many threads for one signature"
    return None


KERNELS = _TALL, _FLAT = tuple(
    kernel(name, partial(_grid, is_tall), _declines) for name, is_tall in {"tall-tiles": True, "one-row": False}.items()
)


def choose(path: Tensor, depth: int, words: Tensor | None, windows: Tensor | None, *_: Any) -> Kernel:
    """A tall tile spreads the work on its prefixes over more words, but leaves fewer threads."""
    return _TALL if path.shape[0] * _Tiling.of(True, path, depth, words).warps(windows) >= _BUSY_WARPS else _FLAT

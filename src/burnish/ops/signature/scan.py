"""The design that is parallel along the path: its tiles, runs and warps. The kernels are in `scan.cu`."""

from typing import Any

from torch import Tensor

from burnish.ops.cuda_source import Constant, CudaSource
from burnish.ops.signature.passes import LANES, Grid, kernel, window_count

_ROW_BYTES = 64  # of a point. A thread holds a run of at least two steps
_RUN_BYTES = 160  # of the increments that a thread holds in registers
_TILE_BYTES = 256
_LIGHT_BYTES = 224  # of a run and a tile, up to which a thread does with 128 registers
_MOST_DEPTH = 9  # a run is walked once for each level, so the code grows with depth^3
_MOST_WARPS = 8  # so that a thread may have 255 registers
_MOST_TILES = 256  # each adds to the whole gradient, atomically, and rounds it
_MOST_BLOCKS = 4224  # as threads of the walk, these are a warp for each processor. From there on it is about as fast
_LEAST_STEPS = 48  # a walk of fewer is over before the prefix sums are

_SOURCE = CudaSource.read(__package__, "tile.cuh", "scan.cu")


def _rows(path: Tensor) -> int:
    channels = path.shape[2]
    return next(rows for rows in range(_TILE_BYTES // (channels * path.itemsize), 0, -1) if channels % rows == 0)


def _tiles(path: Tensor, depth: int) -> int:
    return int(path.shape[2] ** (depth - 1)) // _rows(path)


def _steps(path: Tensor, windows: Tensor | None) -> int:
    """Of a window, as if they covered the path once. The host does not read them."""
    return (path.shape[1] - 1) // window_count(windows)


def _grid(is_backward: bool, path: Tensor, depth: int, _: Tensor | None, windows: Tensor | None) -> Grid:
    """Runs and warps are powers of two, so that few lengths compile apart. No result depends on the batch."""
    channels, size, rows, steps = path.shape[2], path.itemsize, _rows(path), _steps(path, windows)
    step_bytes = (channels + rows % channels + depth - 2) * size
    run, warps = 2, 1
    while run * LANES < steps and 2 * run * step_bytes <= _RUN_BYTES:
        run *= 2
    while run * LANES * warps < steps and warps < _MOST_WARPS:
        warps *= 2
    processor_warps = 16 if run * step_bytes + rows * channels * size <= _LIGHT_BYTES else _MOST_WARPS
    constants: dict[str, Constant] = {
        "ROWS": rows, "COLUMNS": channels, "WARPS": warps, "RUN": run, "RESIDENT": processor_warps // warps,
    }  # fmt: skip
    name, tiles = "signature_scan_backward" if is_backward else "signature_scan_forward", _tiles(path, depth)
    shared = warps * LANES * (run * channels + 1) + channels
    return Grid(_SOURCE, name, tiles, tiles, warps * LANES, shared * size, constants)


def _declines(path: Tensor, depth: int, words: Tensor | None, windows: Tensor | None, *_: Any) -> str | None:
    if words is not None or not 2 <= depth <= _MOST_DEPTH or path.shape[2] * path.itemsize > _ROW_BYTES:
        return f"it takes all words up to a depth of 2 to {_MOST_DEPTH}, and points of at most {_ROW_BYTES} bytes"
    if (tiles := _tiles(path, depth)) > _MOST_TILES:
        return f"a signature has {tiles} tiles, and it takes {_MOST_TILES}"
    if path.shape[0] * window_count(windows) * tiles >= 2**31:
        return "the output needs a grid of 2^31 blocks"
    return None


def suits(path: Tensor, depth: int, words: Tensor | None, windows: Tensor | None, *_: Any) -> bool:
    """Whether the paths are long, and their words too few to fill the card. A scan does about twice a walk's work."""
    if _declines(path, depth, words, windows) or _steps(path, windows) < _LEAST_STEPS:
        return False
    return path.shape[0] * window_count(windows) * _tiles(path, depth) <= _MOST_BLOCKS


KERNEL = kernel(f"scan-{_RUN_BYTES}", _grid, _declines)

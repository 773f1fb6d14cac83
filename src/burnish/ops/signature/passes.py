"""What both designs share on the host: the outputs, and the launches of a pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.ops.cuda_source import Constant, CudaSource
from burnish.ops.declaration import Kernel

LANES = 32


class Grid(NamedTuple):
    """How one pass is launched. `tile.cuh` says what a tile is."""

    source: CudaSource
    name: str
    tiles: int
    """Of one signature."""
    blocks: int
    """Of one signature."""
    threads: int
    shared_bytes: int
    constants: dict[str, Constant]


Design = Callable[[bool, Tensor, int, Tensor | None, Tensor | None], Grid]
"""Takes whether the pass is the backward, and then the path, depth, words and windows."""


def width(channels: int, depth: int, words: Tensor | None) -> int:
    return sum(channels**level for level in range(1, depth + 1)) if words is None else words.shape[0]


def window_count(windows: Tensor | None) -> int:
    return 1 if windows is None else windows.shape[0]


def outputs(path: Tensor, depth: int, words: Tensor | None, windows: Tensor | None, *_: Any) -> list[Tensor]:
    each_window = () if windows is None else windows.shape[:1]
    return [path.new_empty((path.shape[0], *each_window, width(path.shape[2], depth, words)))]


def _launch(
    design: Design, results: Sequence[Tensor], is_backward: bool,
    path: Tensor, depth: int, words: Tensor | None, windows: Tensor | None, lengths: Tensor | None,
) -> None:  # fmt: skip
    """`results` are the output, or its gradient and then the path's."""
    grid, (batch, points, channels) = design(is_backward, path, depth, words, windows), path.shape
    inputs = [
        path.contiguous(),
        *(each if each is None else each.long().contiguous() for each in (words, windows, lengths)),
    ]
    sizes = points, window_count(windows), grid.tiles, results[0].shape[-1]
    # A path's blocks add to its gradient in any order, unless each has a launch to itself.
    blocks = grid.blocks * window_count(windows)
    together = 1 if is_backward and torch.are_deterministic_algorithms_enabled() else blocks
    for first in range(0, blocks, together):
        grid.source.launch(
            grid.name, batch * together, grid.threads, *inputs, *results, *sizes, first, together,
            shared_bytes=grid.shared_bytes, Real=path.dtype, CHANNELS=channels, DEPTH=depth, CHOSEN=words is not None,
            **grid.constants,
        )  # fmt: skip


def _forward(design: Design, saves: bool, *args: Any) -> list[Tensor]:
    _launch(design, results := outputs(*args), False, *args)
    return results


def _backward(design: Design, grads: Sequence[Tensor], _: Sequence[Tensor], path: Tensor, *rest: Any) -> list[Tensor]:
    path_grad = path.new_zeros(path.shape)
    _launch(design, [grads[0].contiguous(), path_grad], True, path, *rest)
    return [path_grad]


def kernel(name: str, design: Design, declines: Callable[..., str | None]) -> Kernel:
    return Kernel(name, partial(_forward, design), partial(_backward, design), declines=declines)

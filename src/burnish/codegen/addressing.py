"""How generated code finds a tensor's elements."""

import math
from collections.abc import Sequence

import torch

WIDE_SPAN = 2**31 - 2**20  # elements from which offsets are 64-bit, with room for a last tile that overhangs


def strides_in(frame: Sequence[int], tensor: torch.Tensor, shape: Sequence[int]) -> list[int]:
    """A stride for each dimension of `frame`, of a tensor that is broadcast to `shape`.

    The dimensions of `shape` and of `frame` correspond once those of size 1 are left out.
    """
    own = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    padded = [0] * (len(shape) - len(own)) + own
    kept = (stride for size, stride in zip(shape, padded, strict=True) if size > 1)
    return [next(kept) if size > 1 else 0 for size in frame]


def offset_terms(index: str, dims: Sequence[tuple[int, int]]) -> list[str]:
    """The terms of an offset, where `index` counts through (size, stride) pairs, outermost first."""
    runs: list[tuple[int, int]] = []
    for size, stride in dims:
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    terms = []
    for position, (size, stride) in enumerate(runs):
        inner = math.prod(size for size, _ in runs[position + 1 :])
        if stride:
            terms.append(times(index + f" // {inner}" * (inner > 1) + f" % {size}" * (position > 0), stride))
    return terms


def times(term: str, factor: int) -> str:
    return term if factor == 1 else f"{term} * {factor}"

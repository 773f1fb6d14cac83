"""The definition: Chen's identity, one linear piece at a time."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

Levels = list[Tensor]
"""Levels 1 to depth of a truncated tensor. Level k is [..., channels^k]."""


def signature(
    path: Tensor, depth: int, words: Tensor | None = None, windows: Tensor | None = None, lengths: Tensor | None = None
) -> Tensor:
    """The iterated integrals of a path, up to a depth or at chosen words, over all of it or over windows."""
    steps = increments(path, windows, lengths)
    result = torch.cat(truncated(steps, depth), dim=-1) if words is None else projected(steps, words)
    return result[:, 0] if windows is None else result


def longest_window(windows: Tensor, points: int) -> int:
    """In steps."""
    return int(max([0, *(windows.long().clamp(0, points).diff()[:, 0] - 1).tolist()]))


def increments(path: Tensor, windows: Tensor | None, lengths: Tensor | None, longest: int | None = None) -> Tensor:
    """[batch, windows, steps, channels]. Shorter stretches are filled with zeros, which leave a signature as it is."""
    steps, points = path[:, 1:] - path[:, :-1], path.shape[1]
    if lengths is not None:
        is_inside = torch.arange(steps.shape[1], device=path.device) + 1 < lengths[:, None]
        steps = steps.where(is_inside[..., None], 0)
    if windows is None:
        return steps[:, None]
    starts, ends = windows.long().clamp(0, points).unbind(1)
    longest = longest_window(windows, points) if longest is None else longest
    times = starts[:, None] + torch.arange(longest, device=path.device)
    is_inside = times + 1 < ends[:, None]
    return steps[:, times.where(is_inside, 0)].where(is_inside[..., None], 0)


def outer(left: Tensor, right: Tensor) -> Tensor:
    return (left[..., :, None] * right[..., None, :]).flatten(-2)


def extended(levels: Levels, step: Tensor) -> Levels:
    """levels ⊗ exp(step), each level by Horner's rule."""
    shares = [step / divisor for divisor in range(1, len(levels) + 1)]

    def level(top: int) -> Tensor:
        total = levels[0] + shares[top]
        for below in range(1, top + 1):
            total = levels[below] + outer(total, shares[top - below])
        return total

    return [level(top) for top in range(len(levels))]


def standing_still(steps: Tensor, depth: int) -> Levels:
    """Zeros that depend on `steps`, so that even a single point has a gradient."""
    zero = steps[..., :0, :].sum((-2, -1))[..., None]
    return [zero.expand(*zero.shape[:-1], steps.shape[-1] ** level) for level in range(1, depth + 1)]


def truncated(steps: Tensor, depth: int) -> Levels:
    return functools.reduce(extended, steps.unbind(-2), standing_still(steps, depth))


def letters_of(words: Tensor, channels: int) -> Tensor:
    """A word ends at its first entry that names no channel. From there on its letters are `channels`."""
    is_letter = ((words >= 0) & (words < channels)).cumprod(1)
    return words.long().where(is_letter.bool(), channels)


def projected(steps: Tensor, words: Tensor) -> Tensor:
    """Each word advances with its own prefixes."""
    channels, depth = steps.shape[-1], words.shape[1]
    letters = letters_of(words, channels)
    zero = standing_still(steps, 1)[0][..., :1, None].expand(*steps.shape[:2], len(words), 1)
    prefixes = [zero] * depth
    for step in F.pad(steps, (0, 1)).unbind(-2):
        moves = step[..., letters].split(1, dim=-1)
        for top in reversed(range(depth)):
            total = prefixes[0] + moves[0] / (top + 1)
            for below in range(1, top + 1):
                total = prefixes[below] + total * (moves[below] / (top - below + 1))
            prefixes[top] = total
    every_word = torch.arange(len(words), device=words.device)
    return torch.cat([zero + 1, *prefixes], dim=-1)[..., every_word, (letters < channels).sum(1)]

"""What the kernels are timed beside: two forms under `torch.compile`, and two libraries.

No compiled graph grows with the path, since a compiler's time grows faster than a graph does.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.codegen.sizes import next_power_of_2
from burnish.core import torch_sizes
from burnish.ops.declaration import Peer, fresh_compiler
from burnish.ops.signature.passes import width
from burnish.ops.signature.reference import increments, letters_of, longest_window, outer

Compiler = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]

_longest = functools.lru_cache(maxsize=1)(longest_window)  # so that no timed call waits for the device


def _parents(moves: Sequence[Tensor], times: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """From level 2 on, what each step's move at that level's letter is multiplied by. All are [..., steps, words]."""
    before, parents, gains = [], [], moves[0]
    for top in range(1, len(moves)):
        before.append(gains.cumsum(-2) - gains)
        parent = before[0] + moves[0] / (top + 1)
        for below in range(1, top):
            parent = before[below] + times(parent, moves[below] / (top - below + 1))
        parents.append(parent)
        if top + 1 < len(moves):
            gains = times(parent, moves[top])
    return parents


def _by_sums(path: Tensor, depth: int, words: Tensor | None, *stretches: Any) -> Tensor:
    """A level at all steps is a cumulative sum over the levels below. The last is needed only at the end."""
    steps = increments(path, *stretches)
    if words is None:
        parents = _parents([steps] * depth, outer)
        shorter = [outer(each, steps).sum(-2) for each in parents[:-1]]
        return torch.cat([steps.sum(-2), *shorter, *((each.mT @ steps).flatten(-2) for each in parents[-1:])], dim=-1)
    letters, padded = letters_of(words, path.shape[2]), F.pad(steps, (0, 1))
    moves, lengths = [padded[..., each] for each in letters.unbind(1)], (letters < path.shape[2]).sum(1)
    gains = [moves[0], *map(torch.mul, _parents(moves, torch.mul), moves[1:])]
    own = functools.reduce(torch.add, (each * (lengths == level) for level, each in enumerate(gains, 1)))
    return own.sum(-2) + (lengths == 0)


def sums_form(compiler: Compiler) -> Callable[..., Tensor]:
    by_sums = compiler(_by_sums)

    def call(path: Tensor, depth: int, words: Tensor | None, windows: Tensor | None, lengths: Tensor | None) -> Tensor:
        if windows is None:
            return by_sums(path, depth, words, None, lengths).squeeze(1)
        return by_sums(path, depth, words, windows, lengths, _longest(windows, path.shape[1]))

    return call


def _product(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    """Chen's identity. The levels lie end to end, so that one kernel writes them."""
    levels = [
        sum((outer(left[k], right[top - 1 - k]) for k in range(top)), left[top] + right[top])
        for top in range(len(left))
    ]
    return torch.cat(levels, dim=-1)


def _of_steps(pairs: Tensor, depth: int) -> Tensor:
    def exponential(step: Tensor) -> list[Tensor]:
        levels = [step]
        for level in range(2, depth + 1):
            levels.append(outer(levels[-1], step / level))
        return levels

    return _product(*map(exponential, pairs.unbind(1)))


def _of_pieces(pairs: Tensor, channels: int, depth: int) -> Tensor:
    return _product(*(each.split([channels**level for level in range(1, depth + 1)], 1) for each in pairs.unbind(1)))


def tree_form(compiler: Compiler) -> Callable[..., Tensor]:
    """Neighbouring pieces are multiplied in pairs. One graph, for any number of pairs, serves every height."""
    of_steps, of_pieces = compiler(_of_steps), compiler(_of_pieces)

    def call(path: Tensor, depth: int, words: Tensor | None, windows: Tensor | None, lengths: Tensor | None) -> Tensor:
        if words is not None:
            raise NotImplementedError("a product of two pieces needs more than the chosen words")
        steps = increments(path, windows, lengths, None if windows is None else _longest(windows, path.shape[1]))
        *leading, count, channels = steps.shape
        leaves = next_power_of_2(max(2, count))
        pieces = of_steps(F.pad(steps, (0, 0, 0, leaves - count)).view(-1, 2, channels), depth)
        for _ in range(leaves.bit_length() - 2):
            torch_sizes.mark_varying(pairs := pieces.unflatten(0, (-1, 2)), 0)
            pieces = of_pieces(pairs, channels, depth)
        return pieces if windows is None else pieces.view(*leading, -1)

    return call


def _compiled(form: Callable[[Compiler], Callable[..., Tensor]]) -> Callable[..., Tensor]:
    return form(fresh_compiler())


def _truncating(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def call(path: Tensor, depth: int, *options: Any) -> Tensor:
        if any(each is not None for each in options):
            raise NotImplementedError("it is compared on whole, truncated signatures only")
        return function(path, depth)[:, -width(path.shape[2], depth, None) :]  # without a leading 1

    return call


def _pathsig() -> Callable[..., Tensor]:
    layer = importlib.import_module("pathsig").Signature
    return _truncating(lambda path, depth: layer(depth=depth)(path))


PEERS = [
    Peer("torch", partial(_compiled, sums_form), "compiled sums"),
    Peer("torch", partial(_compiled, tree_form), "compiled tree"),
    Peer("pathsig", _pathsig),
    Peer("pysiglib", lambda: _truncating(importlib.import_module("pysiglib.torch_api").signature)),
]

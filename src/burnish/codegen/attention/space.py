"""The few tilings that are worth compiling for an attention region."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from burnish.codegen.attention import teams
from burnish.codegen.attention.match import WIDEST_HEAD
from burnish.codegen.attention.offsets import descriptor
from burnish.codegen.attention.spec import Attention
from burnish.codegen.attention.tiling import Arithmetic, Tiling
from burnish.codegen.sizes import LEAST_TILE, cdiv, padded
from burnish.core.device import Card

_MOST_CANDIDATES, _MOST_SHAPES = 8, 5
_TILE_REGISTERS = 164  # of a thread's 255. Addresses, statistics and operands on their way take the others
_CRAMPED_REGISTERS = 116  # without wgmma, the pieces of float32 operands lie in registers or tensor memory too
_LEAST_STEPS = 4  # of one part of the keys: with fewer, its loads never fill the pipeline
_MOST_SPLITS = 64  # the merge holds them all in registers
_MOST_RESIDENT = 4  # programs of four warps, at 128 registers a thread
_LEAST_SKIPPED = 0.2  # of all scores. The proof reads the values once more, which less would not repay
_LEAST_SUMMARIZED = 256  # positions and keys. For fewer, a summary's three launches take longer than the blocks

# Rows, keys, warps and stages. Four warps are one wgmma of 64 rows. Eight share each block of keys between two, and
# with four an SM holds two programs, so that one's softmax runs under the other's products.
_SHAPES = [
    (128, 128, 8, 3),
    (128, 64, 8, 3),
    (64, 64, 4, 3),
    (64, 128, 4, 2),
    (128, 64, 4, 3),
    (128, 32, 8, 3),
    (64, 32, 4, 3),
    (64, 16, 4, 2),
    (32, 32, 4, 2),
    (32, 16, 4, 2),
    (16, 16, 4, 2),
]
_TEAM_SHAPES = [(128, True), (128, False), (64, True)]  # keys, and whether they take turns
_MOST_TEAM_STAGES = 4
# For few rows the keys stream from memory, so what counts is the bytes in flight.
_STREAMING_SHAPES = [(64, 4, 3), (128, 4, 3), (32, 4, 4), (64, 4, 2), (32, 4, 2), (16, 4, 2)]


def tilings(attention: Attention, card: Card) -> list[Tiling]:
    """Best guess first: a few shapes, and then the first of them with each setting changed. Teams come second."""
    fitted = (_fitted(each, attention, card) for each in _shapes(attention, card))
    shapes = list(dict.fromkeys(_shared_out(each, attention, card) for each in fitted if each))[:_MOST_SHAPES]
    varied = [each for each in _variations(shapes, attention, card) if _fitted(each, attention, card) == each]
    varied = [each for each in varied if each not in shapes]
    portable = list(dict.fromkeys([*shapes[:3], *varied[:3], *shapes[3:], *varied[3:]]))[:_MOST_CANDIDATES]
    return [portable[0], *_in_teams(portable[0], attention, card), *portable[1:]] if portable else []


def trials(tiling: Tiling, attention: Attention) -> dict[str, Tiling]:
    """The tiling with each setting that is not known to pay turned the other way, for measuring them side by side."""
    is_whole = tiling.splits == 1 and not attention.needs_maximum
    possible = {
        "lazy": is_whole,
        "estimate": is_whole,
        "polynomial": attention.dtype.itemsize < 4,
        "skip": tiling.splits > 1 and attention.mask is not None,
    }
    turned: dict[str, Any] = {name: not getattr(tiling, name) for name, is_possible in possible.items() if is_possible}
    return {name: replace(tiling, **{name: setting}) for name, setting in turned.items()}


def _shapes(attention: Attention, card: Card) -> Iterator[Tiling]:
    widest = WIDEST_HEAD * 2 // attention.dtype.itemsize
    rows, keys, depth, width = map(padded, (attention.rows, attention.keys, attention.depth, attention.width))
    depth, width = depth if depth <= widest else widest // 4, min(width, widest)
    arithmetic: Arithmetic = "" if attention.dtype is not torch.float32 else "tf32" if attention.tf32 else "tf32x3"
    tma = card.has_tma and all(descriptor(attention, each) for each in (attention.match.key, attention.match.value))
    for block_m, block_n, warps, stages in _SHAPES if rows >= 64 else [(rows, *each) for each in _STREAMING_SHAPES]:
        if block_m <= rows:
            yield Tiling(block_m, min(block_n, keys), depth, width, warps, stages, arithmetic=arithmetic, tma=tma)


def _in_teams(like: Tiling, attention: Attention, card: Card) -> Iterator[Tiling]:
    """Each with as many stages as fit."""
    for block_n, turns in _TEAM_SHAPES if attention.rows > teams.TEAM_ROWS else ():
        tiling = replace(like, block_m=teams.TEAMS * teams.TEAM_ROWS, block_n=block_n, warps=8, teams=True, turns=turns)
        tiling = replace(tiling, skip=is_worth_skipping(attention, tiling.block_m, block_n))
        choices = (replace(tiling, stages=stages) for stages in range(_MOST_TEAM_STAGES, 1, -1))
        fitting = next((each for each in choices if each.shared_bytes(attention, card) <= card.shared_bytes), None)
        if fitting and attention.keys > block_n and not teams.objection(attention, fitting, card):
            yield fitting


def _fitted(tiling: Tiling, attention: Attention, card: Card) -> Tiling | None:
    """With as many of its stages as fit. One of four warps leaves room for a second program if it can."""
    is_cramped = tiling.is_split and card.arch != 90
    if tiling.registers(attention) > (_CRAMPED_REGISTERS if is_cramped else _TILE_REGISTERS):
        return None
    choices = [replace(tiling, stages=stages) for stages in range(tiling.stages, 1, -1)]
    budgets = [card.shared_bytes // 2] * (tiling.warps == 4) + [card.shared_bytes]
    return next((each for most in budgets for each in choices if each.shared_bytes(attention, card) <= most), None)


def _shared_out(tiling: Tiling, attention: Attention, card: Card) -> Tiling:
    """With the keys split if the tiles alone would leave SMs idle, and skipping if that may pay."""
    tiles, blocks = tiling.tiles(attention), cdiv(attention.keys, tiling.block_n)
    # Where a head is one tile, memory sets the pace, and it takes all the programs that an SM can hold to keep it busy.
    resident = min(card.shared_bytes // tiling.shared_bytes(attention, card), _MOST_RESIDENT)
    room = card.processors * (resident if attention.rows <= tiling.block_m else 1)
    if (splits := min(room // tiles, blocks // _LEAST_STEPS, _MOST_SPLITS)) > 1:
        tiling = replace(tiling, splits=cdiv(blocks, cdiv(blocks, splits)))
    return replace(tiling, skip=is_worth_skipping(attention, tiling.block_m, tiling.block_n))


def is_worth_skipping(attention: Attention, block_m: int, block_n: int) -> bool:
    """The tuner cannot tell for a mask that is a tensor, since it times drawn ones, which hide no block.

    With one tile a head, memory sets the pace. The proof reads all values, and under an added mask all keys too.
    """
    band, keys = attention.band, attention.keys
    if attention.mask is None:
        return False
    if band is None:
        return min(attention.rows, keys) >= _LEAST_SUMMARIZED
    if attention.match.may_ignore_unseen_values or not (band.firsts or band.ends):
        return True
    visited = attention.blocks_seen(block_m, block_n)
    proof = (1.0 if attention.mask.is_added else 0.5) if len(visited) == 1 else _LEAST_SKIPPED
    return sum(visited) < (1 - proof) * len(visited) * cdiv(keys, block_n)


def _variations(shapes: list[Tiling], attention: Attention, card: Card) -> Iterator[Tiling]:
    for best in shapes[:1]:
        if best.arithmetic == "tf32x3" and card.arch == 90:  # elsewhere its six products spill, or exceed tensor memory
            yield from (replace(each, arithmetic="bf16x6") for each in shapes[:2])
        if best.splits > 1:
            blocks = cdiv(attention.keys, best.block_n)
            yield replace(best, splits=cdiv(blocks, cdiv(blocks, best.splits // 2)))
            yield replace(best, skip=False)
        yield replace(best, tma=False)
        yield replace(best, stages=2)
        if best.block_m == LEAST_TILE:
            yield replace(best, warps=2)

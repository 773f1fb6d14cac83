"""The tilings worth trying for a product on a card, best guess first."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from burnish.codegen.matmul.estimate import estimate_us
from burnish.codegen.matmul.spec import Matmul
from burnish.codegen.matmul.tiling import BARRIER_BYTES, Tiling, cdiv
from burnish.core.device import Card

BLOCKS = (16, 32, 64, 128, 256)
SKINNY = 256  # rows up to which the other operand's bytes, not arithmetic, set the time
MOST_STAGES = 6
WARPGROUP_ROWS = 64  # the height of one wgmma


def tilings(matmul: Matmul, card: Card) -> list[Tiling]:
    """Every tiling that fits the card's registers and shared memory, by estimated time."""
    found = [
        staged
        for tiling in _shapes(matmul, card)
        for divided in _divisions(tiling, tiling.oriented(matmul), card)
        for staged in _pipelines(divided, tiling.oriented(matmul), card)
    ]
    return sorted(found, key=lambda tiling: estimate_us(tiling.oriented(matmul), tiling, card))


def _shapes(matmul: Matmul, card: Card) -> Iterator[Tiling]:
    """Tile sizes in each orientation and form. Stages and splits are still to be chosen."""
    split = matmul.dtype is torch.float32
    for swap in (False, True) if matmul.m <= SKINNY < matmul.n else (False,):
        oriented = matmul.transposed() if swap else matmul
        for stream in (False, True) if split and oriented.n <= SKINNY else (False,):
            loaded_as_given = oriented.lefts if stream else () if split else oriented.lefts + oriented.rights
            tma = card.has_tma and all(operand.suits_tma for operand in loaded_as_given)
            depths = (32, 64) if split or not tma else (64, 128, 256)
            sizes = (_blocks(oriented.m, BLOCKS), _blocks(oriented.n, BLOCKS), _blocks(matmul.k, depths))
            for block_m, block_n, block_k in itertools.product(*sizes):
                if (warps := _warps(oriented, block_m, block_n)) is None or (swap and block_m < WARPGROUP_ROWS):
                    continue
                tiling = Tiling("tiled", block_m, block_n, block_k, warps, 0, tma=tma, swap=swap, stream=stream)
                yield tiling
                if card.arch == 90 and tma and not stream and _suits_wgmma(tiling, oriented):
                    yield replace(tiling, form="persistent", warps=4 if block_m == WARPGROUP_ROWS else 8)


def _blocks(size: int, choices: tuple[int, ...]) -> list[int]:
    """Those that are not half empty."""
    return [block for block in choices if block < 2 * size] or [choices[0]]


def _warps(matmul: Matmul, block_m: int, block_n: int) -> int | None:
    """The fewest warps that hold the sums: 128 registers a thread, or 64 where a split product keeps more copies."""
    threads = (
        block_m * block_n * matmul.products // (64 if matmul.dtype is torch.float32 and matmul.planes == 2 else 128)
    )
    return 4 if threads <= 128 else 8 if threads <= 256 and block_m > WARPGROUP_ROWS else None


def _suits_wgmma(tiling: Tiling, matmul: Matmul) -> bool:
    """Two products become one wgmma only if they share the left operand and each is whole swizzle rows wide."""
    width = tiling.block_n * len(matmul.rights)
    shares_left = len(matmul.lefts) == 1 and (matmul.products == 1 or tiling.block_n >= 64)
    fits = width <= 256 and (tiling.block_m > WARPGROUP_ROWS or matmul.planes == 1 or width <= 128)
    return shares_left and fits and tiling.block_m >= WARPGROUP_ROWS


def _divisions(tiling: Tiling, matmul: Matmul, card: Card) -> Iterator[Tiling]:
    """K whole, and in as many parts as give every SM one, two or three jobs."""
    tiles, turns = tiling.tiles(matmul), cdiv(matmul.k, tiling.block_k)
    wanted = {min(max(jobs * card.processors // tiles, 1), cdiv(turns, 2)) for jobs in (0, 1, 2, 3)}
    for splits in sorted({cdiv(turns, cdiv(turns, parts)) for parts in wanted}):  # so that no part is empty
        yield replace(tiling, splits=splits, overlap=card.has_tma and (splits > 1 or matmul.dtype is torch.float32))


def _pipelines(tiling: Tiling, matmul: Matmul, card: Card) -> Iterator[Tiling]:
    """As deep as shared memory allows, and for the tiled form also half as deep, so that two programs share an SM."""
    room = card.shared_bytes - BARRIER_BYTES
    if tiling.form == "persistent":
        rooms = {room - tiling.store_bytes(matmul)}
    else:
        room -= tiling.stream * len(matmul.lefts) * tiling.block_m * tiling.block_k * 2 * matmul.planes
        rooms = {room, room // 2} if tiling.tiles(matmul) * tiling.splits > card.processors else {room}
    for stages in sorted({min(each // tiling.stage_bytes(matmul), MOST_STAGES) for each in rooms}):
        if stages >= 3:
            yield replace(tiling, stages=stages)

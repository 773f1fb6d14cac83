"""The tilings worth trying for a product on a card, best guess first."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from burnish.codegen.matmul.estimate import estimate_us
from burnish.codegen.matmul.spec import Matmul
from burnish.codegen.matmul.tiling import BARRIER_BYTES, SWIZZLE_BYTES, WARPGROUP_ROWS, Tiling
from burnish.codegen.sizes import cdiv
from burnish.codegen.triton_api import can_widen_buffers
from burnish.core.device import Card

BLOCKS = (16, 32, 64, 128, 256)
SKINNY = 256  # rows up to which the other operand's bytes, not arithmetic, set the time
MOST_STAGES = 6
MOST_SUMS = 192  # a thread of the persistent form, whose other 48 registers then suffice for an epilogue in strips
LONG_EPILOGUE = 5  # lines, as SiLU and GELU have
# None is 256 wide: that wgmma takes 154 registers, and ptxas allows one instruction only its thread's share at launch.
# The tallest leaves room for 3 stages of 64, and 6 of half the depth keep the tensor cores busier.
HANDOFF_TILES = ((128, 192, 64), (256, 128, 32), (128, 128, 64))


def tilings(matmul: Matmul, card: Card) -> list[Tiling]:
    """Every tiling that fits the card's registers and shared memory, by estimated time."""
    found = [
        staged
        for tiling in _shapes(matmul, card)
        for divided in _divisions(tiling, tiling.oriented(matmul), card)
        for staged in _pipelines(divided, tiling.oriented(matmul), card)
    ]
    return sorted(found, key=lambda tiling: estimate_us(tiling.oriented(matmul), tiling, card))


def variants(matmul: Matmul, card: Card) -> list[Tiling]:
    """More of the persistent form, for half precision: ping-pong, tiles in thirds, and both. By estimated time.

    They are kept apart from `tilings`, since the estimate was not fitted to them.
    """
    if not _has_variants(matmul, card):
        return []
    panel, found = SWIZZLE_BYTES // 2, list[Tiling]()
    # Two thirds of a tile are two of a stage's three boxes, which no view of the whole ring can pick out.
    widths = _blocks(matmul.n, (64, 96, 128, 192, 256) if can_widen_buffers() else (64, 128, 256))
    for block_m, block_n, pingpong in itertools.product(_blocks(matmul.m, (64, 128)), widths, (False, True)):
        warps = 4 if pingpong else 4 * block_m // WARPGROUP_ROWS
        tiling = Tiling("persistent", block_m, block_n, panel, warps, 0, tma=True, pingpong=pingpong)
        width = block_n * matmul.products
        fits = width <= 256 and block_m * width <= 32 * warps * MOST_SUMS
        joins = matmul.rights[0].inner_major or tiling.box_n >= panel  # as in `_suits_wgmma`
        if fits and joins and (pingpong or tiling.in_thirds):
            found += _pipelines(tiling, matmul, card)
    return sorted(found, key=lambda tiling: estimate_us(matmul, tiling, card))


def handoffs(matmul: Matmul, card: Card) -> list[Tiling]:
    """For an epilogue with much to move or compute.

    The tile is handed off in the product's dtype. In fp16 that could overflow before the epilogue scales it.
    """
    whole_tiles = sum(side.access.is_whole for side in matmul.loads + matmul.stores)
    is_long = whole_tiles > 1 or len(matmul.lines) >= LONG_EPILOGUE
    if not (_has_variants(matmul, card) and matmul.dtype is torch.bfloat16 and matmul.products == 1 and is_long):
        return []
    return [
        staged
        for tiling in (Tiling("persistent", *tile, 8, 0, tma=True, handoff=True) for tile in HANDOFF_TILES)
        if can_hide_epilogue(matmul, tiling, card) and (can_widen_buffers() or not tiling.in_thirds)
        for staged in _pipelines(tiling, matmul, card)
    ]


def all_tilings(matmul: Matmul, card: Card) -> list[Tiling]:
    """The usual ones, and then the variants: all that the estimate can rank."""
    return [*tilings(matmul, card), *variants(matmul, card)]


def is_skinny(m: int, n: int) -> bool:
    """Whether the transposed product is worth trying."""
    return m <= SKINNY < n


def can_hide_epilogue(matmul: Matmul, tiling: Tiling, card: Card) -> bool:
    """That takes busy tensor cores, and a second tile an SM to multiply beside it."""
    return matmul.m > SKINNY and tiling.tiles(matmul) > card.processors


def _has_variants(matmul: Matmul, card: Card) -> bool:
    is_plain = matmul.dtype.itemsize == 2 and len(matmul.lefts) == 1 and not matmul.reduced and matmul.run == 1
    return card.arch == 90 and is_plain and all(each.suits_tma for each in matmul.lefts + matmul.rights)


def _shapes(matmul: Matmul, card: Card) -> Iterator[Tiling]:
    """Tile sizes in each orientation and form. Stages and splits are still to be chosen."""
    split = matmul.dtype is torch.float32
    for swap in (False, True) if is_skinny(matmul.m, matmul.n) and not matmul.reduced else (False,):
        oriented = matmul.transposed() if swap else matmul
        for stream in (False, True) if split and oriented.n <= SKINNY else (False,):
            loaded_as_given = oriented.lefts if stream else () if split else oriented.lefts + oriented.rights
            tma = card.has_tma and all(operand.suits_tma for operand in loaded_as_given)
            depths = (32, 64) if split or not tma else (64, 128, 256)
            sizes = (_blocks(oriented.m, BLOCKS), _blocks(oriented.n, BLOCKS), _blocks(matmul.k, depths))
            for block_m, block_n, block_k in itertools.product(*sizes):
                if (warps := _warps(oriented, block_m, block_n, stream)) is None or (swap and block_m < WARPGROUP_ROWS):
                    continue
                tiling = Tiling("tiled", block_m, block_n, block_k, warps, 0, tma=tma, swap=swap, stream=stream)
                if not split or warps * 32 * 64 >= block_m * block_n * matmul.products:  # or its guard would spill
                    yield tiling
                if card.arch == 90 and tma and _suits_wgmma(tiling, oriented):
                    yield replace(tiling, form="persistent", warps=4 if block_m == WARPGROUP_ROWS else 8)


def _blocks(size: int, choices: tuple[int, ...]) -> list[int]:
    """Those that are not half empty."""
    return [block for block in choices if block < 2 * size] or [choices[0]]


def _warps(matmul: Matmul, block_m: int, block_n: int, stream: bool) -> int | None:
    """The fewest warps that hold the sums: 128 registers a thread, or 64 where each step has sums of its own."""
    threads = block_m * block_n * matmul.products // (64 if matmul.planes == 2 or stream else 128)
    return 4 if threads <= 128 else 8 if threads <= 256 and block_m > WARPGROUP_ROWS else None


def _suits_wgmma(tiling: Tiling, matmul: Matmul) -> bool:
    """Two products become one wgmma, if they share the left operand and their right tiles join up in shared memory.

    A tile lies there as panels one swizzled row wide. Two join if each is one panel along K, or whole panels along N.
    """
    width, panel = tiling.block_n * len(matmul.rights), SWIZZLE_BYTES // 2
    along_k = matmul.dtype is torch.float32 or matmul.rights[0].inner_major
    joins = matmul.products == 1 or (tiling.block_n >= panel and (tiling.block_k <= panel or not along_k))
    fits = width <= (128 if matmul.planes == 2 or tiling.stream else 256)
    return len(matmul.lefts) == 1 and joins and fits and tiling.block_m >= WARPGROUP_ROWS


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

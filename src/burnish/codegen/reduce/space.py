"""The tilings that are worth trying for a reduction on a card."""

from burnish.codegen.reduce.schedule import Schedule
from burnish.codegen.reduce.spec import Reduction
from burnish.codegen.reduce.tiling import Tiling
from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.core.device import Card

SECTOR_BYTES, LINE_BYTES = 32, 128  # the least that memory delivers, and what a warp should ask for at once
MOST_HELD = 32768  # float32 values in one program: half of an SM's registers, which leaves the rest for working
ROOMY = MOST_HELD // 4  # up to here several programs share an SM, and one loads while another reduces
MOST_STEPS = 512  # a lane adds in sequence, and beyond this its rounding error would pass eager's
WAVES = 8  # programs for each SM when rows are split: enough that the last wave's idle SMs matter little
_MOST_CANDIDATES = 6


def tilings(reduction: Reduction, card: Card) -> list[Tiling]:
    """Best guess first. Rows are read once if they fit in registers and there are enough of them to fill the card."""
    resident = _resident(reduction, card)
    if resident and resident[0].rows * resident[0].cols <= ROOMY:
        return resident[:4]
    found = [*resident[:2], *_relay(reduction, card), *_looped(reduction, card), *_split(reduction, card)]
    return list(dict.fromkeys(found))[:_MOST_CANDIDATES]


def _neighbours(reduction: Reduction, nbytes: int) -> int:
    """The rows that a tile must span to read `nbytes` in one piece."""
    rows = next_power_of_2(cdiv(nbytes, reduction.run * reduction.main.dtype.itemsize))
    return min(rows, next_power_of_2(reduction.rows))


def _block(reduction: Reduction, elements: int, nbytes: int = LINE_BYTES) -> tuple[int, int]:
    rows = _neighbours(reduction, nbytes)
    return rows, min(elements // rows, next_power_of_2(reduction.cols))


def _resident(reduction: Reduction, card: Card) -> list[Tiling]:
    cols = next_power_of_2(reduction.cols)
    streams = sum(load.is_full for load in reduction.loads)
    most_rows = MOST_HELD // min(max(streams, 1), 2) // cols
    if most_rows < _neighbours(reduction, SECTOR_BYTES):
        return []
    filling = next_power_of_2(reduction.rows // card.processors + 1) // 2  # the most that leave no SM without a tile
    most_rows = min(most_rows, max(filling, _neighbours(reduction, SECTOR_BYTES)))
    found = []
    # A tile's size and the elements of each thread. More of them mean more loads in flight and fewer shuffles, but
    # fewer threads on an SM.
    for elements, per_thread, nbytes in ((2048, 16, LINE_BYTES), (4096, 32, 64), (1024, 8, 64), (8192, 64, 512)):
        rows = min(max(elements // cols, _neighbours(reduction, nbytes)), most_rows)
        warps = rows * cols // (32 * per_thread)
        found.append(Tiling("resident", rows, cols, min(max(warps, 1), 32 if per_thread <= 16 else 16)))
    return list(dict.fromkeys(found))


def _looped(reduction: Reduction, card: Card) -> list[Tiling]:
    """Large programs, so that few rows are in flight and the second sweep finds more of them in L2."""
    found = []
    for elements, warps, stages in ((8192, 16, 1), (4096, 16, 4)):
        rows, cols = _block(reduction, elements)
        tiling = Tiling("looped", rows, cols, warps, cdiv(reduction.cols, cols), stages)
        staged = (stages - 1) * elements * sum(load.dtype.itemsize for load in reduction.loads if load.col)
        fills_card = 2 * tiling.tiles(reduction) >= card.processors
        if fills_card and 1 < tiling.steps <= MOST_STEPS and staged < card.shared_bytes * 3 // 4:
            found.append(tiling)
    return found


def _relay(reduction: Reduction, card: Card) -> list[Tiling]:
    """For tensors that overflow L2 and rows that do not. Hopper's L2 keeps a line twice, once in each half."""
    if len(Schedule(reduction, online=True).sweeps) < 2:
        return []
    if reduction.rows * reduction.cols * reduction.streamed_bytes <= card.cache_bytes // 2:
        return []
    found = []
    for nbytes, warps in ((32768, 8), (16384, 4)):
        rows, cols = _block(reduction, nbytes // next_power_of_2(max(reduction.streamed_bytes, 4)))
        if cols < reduction.cols and rows * reduction.cols * reduction.streamed_bytes <= card.cache_bytes // 3:
            found.append(Tiling("relay", rows, cols, warps))
    return found


def _split(reduction: Reduction, card: Card) -> list[Tiling]:
    found = []
    for elements, warps, waves in ((2048, 4, 2 * WAVES), (4096, 8, WAVES // 2), (1024, 4, WAVES)):
        rows, cols = _block(reduction, elements)
        parts = cdiv(waves * card.processors, cdiv(reduction.rows, rows))
        steps = min(cdiv(cdiv(reduction.cols, cols), parts), MOST_STEPS)
        tiling = Tiling("split", rows, cols, warps, steps)
        if tiling.parts(reduction) > 1:
            found.append(tiling)
    return found

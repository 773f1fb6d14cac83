"""How a scan's work is divided, and the divisions that are worth trying."""

from dataclasses import dataclass
from typing import Literal

import torch

from burnish.codegen.scan.spec import Scan
from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.core.device import Card

_THREAD_ELEMENTS = 16  # four 16-byte loads a thread are in flight, and the scan's copies still fit in registers
_BUSY_WARPS = 16  # on each SM: with 2 KB of loads each, enough to cover the latency of DRAM
_LEAST_WINDOW = 32  # tiles between two links of a chain, each of which costs a round trip to L2
_MOST_LINKS = 128  # each rounds the carry, and 256 of them take a float32 sum to the limit of the tolerance


@dataclass(frozen=True)
class Tiling:
    form: Literal["walk", "chain", "two-pass"]
    rows: int
    steps: int
    """A tile's length along the axis."""
    warps: int
    stages: int = 1
    """Tiles in flight for a program that loops."""
    segments: int = 1
    """Programs that share a row in the two-pass form."""

    def tiles(self, scan: Scan) -> int:
        return cdiv(len(scan.extent), self.steps)

    def bands(self, scan: Scan) -> int:
        return cdiv(scan.rows, self.rows)

    @property
    def window(self) -> int:
        """Tiles in a group of a chain. No two threads may poll one slot, or they could disagree on whether to go on."""
        return max(_LEAST_WINDOW, 32 * self.warps // self.rows)

    def __str__(self) -> str:
        flags = [f"s{self.stages}"] * (self.stages > 1) + [f"split{self.segments}"] * (self.segments > 1)
        return "-".join([self.form, f"{self.rows}x{self.steps}", f"w{self.warps}", *flags])


def tilings(scan: Scan, card: Card) -> list[Tiling]:
    """Walks where there are rows enough to fill the card, and otherwise forms that share a row among programs."""

    def tiling(form: Literal["walk", "chain", "two-pass"], warps: int, stages: int, line_bytes: int = 128) -> Tiling:
        rows, steps = _tile(scan, warps, line_bytes)
        tiles = cdiv(len(scan.extent), steps)
        wanted = cdiv(2 * _BUSY_WARPS * card.processors, warps * cdiv(scan.rows, rows)) if form == "two-pass" else 1
        each = cdiv(tiles, min(wanted, tiles))
        return Tiling(form, rows, steps, warps, min(stages, each), cdiv(tiles, each))

    walks = [tiling("walk", 4, 3), tiling("walk", 4, 1), tiling("walk", 1, 4), tiling("walk", 8, 3)]
    if scan.across:
        walks[1] = tiling("walk", 4, 3, line_bytes=512)
    warps_at_work = walks[0].bands(scan) * walks[0].warps / card.processors
    if warps_at_work >= _BUSY_WARPS or walks[0].tiles(scan) <= 4:
        return list(dict.fromkeys(walks))
    # A slot of the chain holds a flag and a value in one 64-bit word.
    chains = [tiling("chain", 8, 1), tiling("chain", 4, 1)] if scan.dtype is not torch.int64 else []
    chains = [each for each in chains if each.tiles(scan) <= _MOST_LINKS * each.window]
    shared = [*chains, tiling("two-pass", 4, 3), tiling("two-pass", 8, 1)]
    if warps_at_work >= 1:
        shared = [walks[3], tiling("walk", 4, 4, line_bytes=64), *shared]
    return list(dict.fromkeys(shared))


def _tile(scan: Scan, warps: int, line_bytes: int) -> tuple[int, int]:
    """Rows and steps. Across a strided axis, the rows span `line_bytes` of memory."""
    elements = 32 * warps * _THREAD_ELEMENTS * 4 // scan.dtype.itemsize
    most_rows, most_steps = next_power_of_2(scan.rows), max(4, next_power_of_2(len(scan.extent)))
    rows = min(most_rows, line_bytes // scan.outputs[0].dtype.itemsize, elements // 4) if scan.across else 1
    steps = min(most_steps, elements // rows)
    return min(most_rows, elements // steps), steps

"""How a pooling's work is divided, and the divisions that are worth trying."""

import itertools
import math
from dataclasses import dataclass
from typing import Literal

from burnish.codegen.pool.spec import Pool
from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.core.device import Card
from burnish.core.tensors import ALIGNMENT_BYTES

WARPS = 4
_THREADS = 32 * WARPS
_LOAD_BUDGETS = (32, 16, 64)  # unrolled loads a thread: more share more taps, and fewer leave room for more warps
_LEAST_LOADS = 16  # scalar loads in flight for a thread with nothing to share, to cover the latency of DRAM
_MOST_VALUES = 256  # loaded by a thread. They are combined as they arrive, and about half may be in registers at once
_MOST_OUTPUTS = 32  # of a thread, which it holds until its last load
_SETUP_COST = 30  # of finding a job's coordinates, in the units of `_cost`
_LEAST_SWEPT_TAPS = 4  # along the last axis. With fewer, most of a sweep goes into combining across threads
_MOST_SWEPT_TAPS = 2048  # one row of a window has to fit a tile


@dataclass(frozen=True)
class Tiling:
    form: Literal["block", "sweep"]
    block: tuple[int, ...]
    """The outputs of one job along each axis."""
    jobs: int
    """Of one program."""
    vector: int = 1
    """Neighbours along the last axis that one load fetches."""

    def counts(self, pool: Pool) -> list[int]:
        """Jobs along each axis."""
        return [cdiv(axis.pooled, size) for axis, size in zip(pool.axes, self.block, strict=True)]

    def total(self, pool: Pool) -> int:
        return pool.batch * math.prod(self.counts(pool)) * pool.channels

    def loads(self, pool: Pool) -> int:
        """Of one job in the block form."""
        vectors = [1] * (len(pool.axes) - 1) + [self.vector]
        return math.prod(
            len({at // vector for output in range(size) for at in axis.reads(output)})
            for axis, size, vector in zip(pool.axes, self.block, vectors, strict=True)
        )

    def __str__(self) -> str:
        block = ["x".join(map(str, self.block))] * (self.form == "block")
        return "-".join([self.form, *block, f"j{self.jobs}", *[f"v{self.vector}"] * (self.vector > 1)])


def tilings(pool: Pool, card: Card) -> list[Tiling]:
    """The cheapest block for each budget of loads, one of another width, one with scalar loads, and sweeps."""

    def cheapest(blocks: list[Tiling], budget: int) -> list[Tiling]:
        fitting = [tiling for tiling in blocks if tiling.loads(pool) <= budget]
        return sorted(fitting, key=lambda tiling: _cost(pool, tiling, card))[:1]

    scalar = _blocks(pool, 1)
    widest = _blocks(pool, pool.vector) if pool.vector > 1 and pool.channels == 1 else scalar
    chosen = [tiling for budget in _LOAD_BUDGETS for tiling in cheapest(widest, budget)]
    widths = {tiling.block[-1] for tiling in chosen}
    chosen += cheapest([tiling for tiling in widest if tiling.block[-1] not in widths], _LOAD_BUDGETS[0])
    chosen += cheapest(scalar, _LOAD_BUDGETS[0])
    taps = next_power_of_2(pool.axes[-1].taps)
    is_large = pool.taps > _LOAD_BUDGETS[0] or min(pool.axes[-1].taps, pool.axes[-1].stride) >= _LEAST_SWEPT_TAPS
    if is_large and taps <= _MOST_SWEPT_TAPS:
        chosen += [Tiling("sweep", (1,) * len(pool.axes), max(1, each * _THREADS // taps)) for each in (4, 8)]
    return list(dict.fromkeys(chosen))


def _blocks(pool: Pool, vector: int) -> list[Tiling]:
    sides = [[size for size in (1, 2, 4, 8) if size < 2 * axis.pooled] for axis in pool.axes]
    if vector > 1:  # every job then starts at the same place within a vector
        sides[-1] = [size for size in (1, 2, 4, 8) if size * pool.axes[-1].stride % vector == 0]
    elif pool.channels == 1:  # neighbouring threads take neighbouring outputs
        sides[-1] = [1]
    found = []
    for block in itertools.product(*sides):
        # With channels innermost, a thread's jobs are the neighbours of one vector.
        each = math.gcd(pool.channels, ALIGNMENT_BYTES // pool.dtype.itemsize)
        if each == vector == math.prod(block) == 1 and pool.taps < _LEAST_LOADS:
            each = next_power_of_2(cdiv(_LEAST_LOADS, pool.taps))
        tiling = Tiling("block", block, _THREADS * each, vector)
        if tiling.loads(pool) * vector * each <= _MOST_VALUES and math.prod(block) * each <= _MOST_OUTPUTS:
            found.append(tiling)
    return found


def _cost(pool: Pool, tiling: Tiling, card: Card) -> float:
    """Only for ranking blocks. L1 serves a warp's load one 128-byte line at a time, and issuing it costs about two."""
    apart_bytes = tiling.block[-1] * pool.axes[-1].stride * pool.dtype.itemsize
    lines = min(32, 32 * (ALIGNMENT_BYTES if pool.channels > 1 else apart_bytes) / 128)
    programs = max(cdiv(tiling.total(pool), tiling.jobs), 4 * card.processors)  # fewer leave the card partly idle
    return programs * tiling.jobs * (tiling.loads(pool) * (lines + 2) + _SETUP_COST)

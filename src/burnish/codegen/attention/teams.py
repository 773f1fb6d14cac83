"""What Hopper's persistent form needs of a region: every streamed tensor must come through the copy engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from burnish.codegen.attention import offsets
from burnish.codegen.attention.digits import Address
from burnish.codegen.attention.repack import repacks
from burnish.codegen.attention.spec import Attention
from burnish.codegen.attention.tiling import Tiling
from burnish.codegen.sizes import cdiv
from burnish.core.device import Card

TEAMS, TEAM_ROWS = 2, 64  # a team is a warpgroup, whose wgmma has this many rows
_HEAD_SIZES = (64, 128)  # narrower rows take another swizzle, and wider ones leave no registers for the next queries
_BIAS_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Staged:
    """A bias whose tiles come with the keys."""

    name: str
    tensor: str
    dtype: torch.dtype
    descriptor: offsets.Descriptor


def staged_biases(attention: Attention, block_n: int) -> dict[tuple[str, Address], Staged] | None:
    """By the name and the address of what the kernel reads. None if one of them cannot be staged."""
    packed, found = repacks(attention, attention.tile_loads, block_n), dict[tuple[str, Address], Staged]()
    for load in attention.tile_loads:
        tensor, address, spec = attention.tensor(load.tensor), load.address, attention.spec(load.tensor)
        if copy := packed.get((tensor, address)):
            tensor, address = copy.name, copy.address
        descriptor = offsets.tile_descriptor(attention, address)
        if descriptor is None or spec.dtype not in _BIAS_DTYPES:
            return None
        found.setdefault((tensor, address), Staged(f"bias{len(found)}", tensor, spec.dtype, descriptor))
    return found


def objection(attention: Attention, tiling: Tiling, card: Card) -> str | None:
    """Why the tiling cannot run in teams."""
    found = attention.match
    operands = (found.query, found.key, found.value, found.result)
    needs = {
        "a Hopper card": card.arch == 90,
        "half precision": attention.dtype.itemsize == 2 and {each.spec.dtype for each in operands} == {attention.dtype},
        f"{TEAMS * TEAM_ROWS} rows and 8 warps": (tiling.block_m, tiling.warps) == (TEAMS * TEAM_ROWS, 8),
        "64 or 128 keys a step, and two stages or more": tiling.block_n in (64, 128) and tiling.stages > 1,
        "whole heads of one size, from 33 to 128": tiling.block_d == tiling.block_e in _HEAD_SIZES
        and max(attention.depth, attention.width) <= tiling.block_d,
        "the copy engine": tiling.tma and all(offsets.descriptor(attention, each) for each in (found.key, found.value)),
        "biases with one stride from row to row": staged_biases(attention, tiling.block_n) is not None,
        "a band to skip by": not tiling.skip or attention.band is not None,
        "the plain softmax": not (tiling.splits > 1 or tiling.lazy or tiling.polynomial or tiling.estimate),
    }
    return next((f"teams need {need}" for need, is_met in needs.items() if not is_met), None)


def context(attention: Attention, tiling: Tiling, card: Card, staged: Sequence[Staged], section: int) -> dict[str, Any]:
    job_tiles = _job_tiles(attention, tiling, card, section)
    bias_bytes = sum(tiling.block_m * each.dtype.itemsize for each in staged)
    return {
        "staged": staged,
        "team_count": TEAMS,
        "team_rows": TEAM_ROWS,
        "job_tiles": job_tiles,
        "programs": min(card.processors, tiling.tiles(attention) // job_tiles),
        "key_stage_bytes": tiling.block_n * (tiling.block_d * attention.dtype.itemsize + bias_bytes),
    }


def _job_tiles(attention: Attention, tiling: Tiling, card: Card, section: int) -> int:
    """1 or 2, whichever lets the busiest program end sooner. The jobs are dealt out in turn."""
    if not (tiling.skip and attention.band) or cdiv(attention.rows, tiling.block_m) % 2:
        return 1
    # Beginning and ending a tile takes about as long as a step.
    costs = [1 + count for count in attention.blocks_seen(tiling.block_m, tiling.block_n)][::-1]
    paired = [costs[place] + costs[-1 - place] for place in range(len(costs) // 2)]

    def longest(head_jobs: list[int]) -> int:
        jobs = [cost for cost in head_jobs for _ in range(section)] * (attention.heads // section)
        return max(sum(jobs[program :: card.processors]) for program in range(card.processors))

    return 2 if longest(paired) < longest(costs) else 1

"""Puts similar queries in teams, and joins each team's lists into one. The host never waits for either.

A sketch of each list says how alike two queries are, and how long a team's union will be. So a team that would gain
nothing costs only its sketches: it gets no union, and its queries go one at a time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.ops.attention.tiles import strided
from burnish.ops.cuda_source import Constant, CudaSource

WINDOW = 64
"""Teams are formed among this many neighbours."""

STEP = 64
"""A union of tokens is filled up to a multiple of this."""

_SOURCE = CudaSource.read("burnish.ops.sparse_attention", "planning.cu")
_BUCKETS = 512  # of a sketch
_THINNING = 16  # a long list is sampled, so that it fills one bucket in this many
_FORMERS, _MOST_UNITERS = 512, 256  # threads of a block
_MOST_LOADS = 16  # in flight, for each of a processor's 1024 threads
_MOST_TABLE_WORDS = 1 << 14  # three blocks then fit a processor of an H100. More pages take more passes


class Teams(NamedTuple):
    order: Tensor
    """[batch, heads, places]: the queries, team by team. Numbers past the last query are padding."""
    sizes: Tensor
    """[batch, heads, teams]: of each union, or -1 if the team has none."""
    pages: Tensor
    """[batch, heads, teams, room]: the unions."""
    bits: Tensor
    """Likewise: bit i says that member i lists the page."""
    masks: Tensor | None = None
    """[batch, heads, teams, room / STEP, team, STEP / 32]: the same bits, member by member."""


def plan(indices: Tensor, pages: int, team: int, masked: bool = False, causal: bool = False) -> Teams:
    """If `causal`, pages are tokens and the queries are the last of them. A union then has none that nobody sees."""
    batch, queries, heads, length = indices.shape
    places, room, slots = cdiv(queries, WINDOW) * WINDOW, cdiv(team * length, STEP) * STEP, next_power_of_2(length)
    order = indices.new_empty((batch, heads, places), dtype=torch.int32)
    sizes = order.new_empty((batch, heads, places // team))
    masks = order.new_empty((*sizes.shape, room // STEP, team, STEP // 32)) if masked else None
    teams = Teams(order, sizes, order.new_empty((*sizes.shape, room)), order.new_empty((*sizes.shape, room)), masks)

    uniters = min(max(team * slots, 32), _MOST_UNITERS)
    words = min(max(next_power_of_2(cdiv(pages * team, 32)), 256), _MOST_TABLE_WORDS)
    constants: dict[str, Constant] = {
        **{"Index": indices.dtype, "TEAM": team, "WINDOW": WINDOW, "STEP": STEP, "TABLE_WORDS": words},
        **{"BUCKETS": _BUCKETS, "SPREAD": max(_BUCKETS, _THINNING * slots)},
        **{"FORMERS": _FORMERS, "SKETCHED_AT_ONCE": min(cdiv(slots, 32), _MOST_LOADS)},
        **{"UNITERS": uniters, "UNITED_AT_ONCE": min(cdiv(team * slots, uniters), _MOST_LOADS)},
    }
    lists, horizon = (*strided(indices), queries, heads, length, pages, places), pages - causal * (queries - 1)
    _SOURCE.launch("form_teams", order.numel() // WINDOW, _FORMERS, *lists, order, sizes, shared_bytes=0, **constants)
    _SOURCE.launch("unite", sizes.numel(), uniters, *lists, *teams, room, horizon, shared_bytes=4 * words, **constants)
    return teams

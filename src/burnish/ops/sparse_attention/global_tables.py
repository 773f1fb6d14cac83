"""Forms teams as `teams.py` does, but in Triton, and so with sketches and tables in global memory."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.ops.attention.tiles import locate, strided
from burnish.ops.sparse_attention.teams import WINDOW, Teams

_BUCKETS = 512  # of a sketch
_THINNING = 16  # a long list is sampled, so that it fills one bucket in this many
_WORTHWHILE = tl.constexpr(0.7)  # the longest union that is shared, over the lists' sum: its tiles have more rows
_UNITERS = 528  # programs, each with a table of all pages
_MOST_TABLE_ENTRIES = 1 << 26


@triton.jit
def load_list(indices, batch, query, head, slots, queries, length, pages):
    """Pages, and which of them exist."""
    page = tl.load(locate(indices, batch, query, head) + slots, (query < queries) & (slots < length), -1)
    return page.to(tl.int32), (page >= 0) & (page < pages)


@triton.jit
def distinct(occupied, BUCKETS: tl.constexpr):
    """How many different pages it takes, on average, to occupy so many buckets."""
    return -BUCKETS * tl.log(1.0 - tl.minimum(occupied, BUCKETS - 1.0) / BUCKETS)


@triton.jit(do_not_specialize=["queries", "heads", "pages", "spread"])
def form_teams(
    indices, sketches_ptr, order_ptr, sizes_ptr, queries, heads, length, pages, spread,
    TEAM: tl.constexpr, WINDOW: tl.constexpr, BUCKETS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """A program a window. The first free query starts a team, and takes in turn whoever shares most with it so far.

    sketches [windows, WINDOW, BUCKETS] are zero on entry. Pages are hashed to `spread` buckets, of which the first
    BUCKETS are kept. Sizes are left at 0 for the teams that are worth a union.
    """
    window, windows, lanes = tl.program_id(0).to(tl.int64), tl.cdiv(queries, WINDOW), tl.arange(0, WINDOW)
    sequence, first = window // windows, (window % windows).to(tl.int32) * WINDOW
    sketches_ptr += (window * WINDOW + lanes[:, None]) * BUCKETS
    for start in range(0, length, SLOTS):
        slots, query = start + tl.arange(0, SLOTS)[None, :], first + lanes[:, None]
        page, exists = load_list(indices, sequence // heads, query, sequence % heads, slots, queries, length, pages)
        mixed = page.to(tl.uint32) * 0x2C1B3C6D
        bucket = (((mixed ^ mixed >> 15) * 0x297A2D39) >> 8).to(tl.int32) & (spread - 1)
        tl.store(sketches_ptr + bucket, 1, exists & (bucket < BUCKETS))
    tl.debug_barrier()

    common = tl.zeros([WINDOW, WINDOW], tl.float32)
    for start in tl.range(0, BUCKETS, WINDOW, num_stages=1):
        sketches = tl.load(sketches_ptr + start + lanes[None, :]).to(tl.float16)
        common = tl.dot(sketches, sketches.T, common)

    place, affinity = tl.full([WINDOW], -1, tl.int32), tl.zeros([WINDOW], tl.float32)
    for step in range(WINDOW):
        affinity = tl.where(step % TEAM == 0, 0.0, affinity)
        is_chosen = lanes == tl.argmax(tl.where(place < 0, affinity, -1.0), 0)
        place = tl.where(is_chosen, step, place)
        affinity += tl.sum(tl.where(is_chosen[None, :], common, 0.0), 1)
    tl.store(order_ptr + window * WINDOW + place, first + lanes)

    belongs = lanes[:, None] == (place // TEAM)[None, :]  # [teams, queries], with rows to spare
    occupied = tl.zeros([WINDOW], tl.float32)
    for start in tl.range(0, BUCKETS, WINDOW, num_stages=1):
        hits = tl.dot(belongs.to(tl.float16), tl.load(sketches_ptr + start + lanes[None, :]).to(tl.float16))
        occupied += tl.sum(tl.minimum(hits, 1.0), 1)
    own = distinct(tl.sum(tl.where(lanes[:, None] == lanes[None, :], common, 0.0), 0), BUCKETS)
    pays = distinct(occupied, BUCKETS) <= _WORTHWHILE * tl.sum(tl.where(belongs, own[None, :], 0.0), 1)
    tl.store(sizes_ptr + window * (WINDOW // TEAM) + lanes, tl.where(pays, 0, -1), lanes < WINDOW // TEAM)


@triton.jit(do_not_specialize=["queries", "heads", "pages", "places", "count"])
def unite(
    indices, tables_ptr, teams, queries, heads, length, pages, places, count, TEAM: tl.constexpr, SLOTS: tl.constexpr
):
    """Programs take teams in turn. Each has a table [pages] of members' bits, which is zero between teams.

    Members first set their bits. Then the first member to list a page adds it to the union, so the order is fixed.
    Bits cannot say that a query lists a page twice, so such a team gets no union.
    """
    order_ptr, sizes_ptr, pages_ptr, bits_ptr = teams
    table_ptr, members = tables_ptr + tl.program_id(0).to(tl.int64) * pages, tl.arange(0, TEAM)[:, None]
    for team in range(tl.program_id(0), count, tl.num_programs(0)):
        planned = tl.cast(team, tl.int64) * TEAM
        if tl.load(sizes_ptr + team) == 0:
            batch, head = planned // places // heads, planned // places % heads
            query, bit = tl.load(order_ptr + planned + members), tl.broadcast_to(1 << members, TEAM, SLOTS)
            repeats = tl.zeros([TEAM, SLOTS], tl.int32)
            for start in range(0, length, SLOTS):
                slots = start + tl.arange(0, SLOTS)[None, :]
                page, exists = load_list(indices, batch, query, head, slots, queries, length, pages)
                repeats |= tl.where(exists, tl.atomic_or(table_ptr + page, bit, exists, "relaxed") & bit, 0)
            is_plain = tl.max(repeats) == 0
            tl.debug_barrier()

            size = 0
            for start in range(0, length, SLOTS):
                slots = start + tl.arange(0, SLOTS)[None, :]
                page, exists = load_list(indices, batch, query, head, slots, queries, length, pages)
                bits = tl.load(table_ptr + page, exists, 0, volatile=True)
                is_first = bits & -bits == bit
                ranks = tl.cumsum(is_first.to(tl.int32).reshape(TEAM * SLOTS), 0).reshape(TEAM, SLOTS)
                tl.store(pages_ptr + planned * length + (size + ranks - 1), page, is_first)
                tl.store(bits_ptr + planned * length + (size + ranks - 1), bits, is_first)
                size += tl.max(ranks)
                tl.debug_barrier()
                tl.store(table_ptr + page, 0, is_first)  # another member that finds it cleared is still not the first
            tl.debug_barrier()
            tl.store(sizes_ptr + team, tl.where(is_plain, size, -1))


def plan(indices: Tensor, pages: int, team: int) -> Teams:
    batch, queries, heads, length = indices.shape
    windows = cdiv(queries, WINDOW)
    order = indices.new_empty((batch, heads, windows * WINDOW), dtype=torch.int32)
    sizes = order.new_empty((batch, heads, windows * WINDOW // team))
    teams = Teams(order, sizes, *(order.new_empty((*sizes.shape, team * length)) for _ in range(2)))
    lists, slots = strided(indices), next_power_of_2(length)

    sketches = order.new_zeros((order.numel(), _BUCKETS), dtype=torch.int8)
    form_teams[(batch * heads * windows,)](
        lists, sketches, order, sizes, queries, heads, length, pages, max(_BUCKETS, _THINNING * slots),
        team, WINDOW, _BUCKETS, min(max(slots, 16), 64), num_warps=4,
    )  # fmt: skip

    programs = max(1, min(sizes.numel(), _UNITERS, _MOST_TABLE_ENTRIES // pages))
    tile = min(max(team * slots, 128), 1024)  # no fewer entries than threads, so that none is held twice
    unite[(programs,)](
        lists, order.new_zeros((programs, pages)), teams[:4], queries, heads, length, pages, order.shape[2],
        sizes.numel(), team, tile // team, num_warps=4, num_stages=1,
    )  # fmt: skip
    return teams

"""Hopper's kernel, in Gluon: a warp loads, and two teams take a whole tile of queries each.

So the verdict on a tile stays within a warpgroup, and the teams keep their own pace: the tensor cores serve one while
the other decides or weighs. They share each load, and no load waits for a verdict. A thread holds 128 sums and 64
scores.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from burnish.codegen.sizes import cdiv, padded
from burnish.ops.attention.reference import scale_of
from burnish.ops.attention.ring import (
    HALF_DEPTH,
    TEAMS,
    absorb,
    barriers,
    buffers_for,
    copy,
    described,
    fill,
    matrix,
    new_ring,
    place_of,
    release,
    scores_of,
    store_mean,
    sums_layout,
    sweep,
    values_of,
)
from burnish.ops.block_sparse_attention import reference
from burnish.ops.tile_math import LOG2_E, pinned

ROWS, KEYS = gl.constexpr(reference.ROWS), gl.constexpr(reference.KEYS)
_STAGES = gl.constexpr(4)  # as many as fit. Team 0 ends two steps early, and with fewer than two the ring would stall


@gluon.jit
def produce(sources, queries, ring, place, tokens, group):
    Q, K, V = sources
    batch, head, first = place
    q_buffers, landed = queries
    for team in gl.static_range(TEAMS):
        mbarrier.expect(landed.index(team), Q.block_type.nbytes)
        copy(Q, [batch, head, first + team * ROWS, 0], landed.index(team), q_buffers.index(team))
    for step in range(gl.cdiv(gl.minimum(first + TEAMS * ROWS, tokens), KEYS)):
        corner = [batch, head // group, step * KEYS, 0]
        fill(ring, step, K, corner, V, corner)


@gluon.jit
def consume(shared, team, DIM: gl.constexpr):
    sources, queries, ring, place, thresholds_ptr, out_ptr, tokens, heads, columns, scale = shared
    Q, K, V = sources
    batch, head, first = place
    q_buffers, landed = queries
    PADDED: gl.constexpr = Q.block_type.shape[3]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums_layout(KEYS, HALF_DEPTH))
    first += team * ROWS
    positions, rate = first + gl.arange(0, ROWS, BY_ROW), scale * LOG2_E
    threshold = gl.load(thresholds_ptr + head * columns + gl.minimum(first // ROWS, columns - 1))
    sums = pinned(gl.zeros([ROWS, PADDED], gl.float32, sums_layout(PADDED, HALF_DEPTH)))
    state = sums, gl.full([ROWS], float("-inf"), gl.float32, BY_ROW), gl.zeros([ROWS], gl.float32, BY_ROW)

    mbarrier.wait(landed.index(team), 0)
    earlier = gl.cdiv(gl.minimum(first, tokens), KEYS)
    for step in range(earlier):
        own = gl.where(step < tokens, team, 1 - team)  # always `team`, but constant addresses would be kept, and spill
        scores = scores_of(matrix(q_buffers.index(own), Q), ring, step, K)
        if not gl.max(gl.where(positions < tokens, gl.max(scores, 1), float("-inf")), 0) * scale < threshold:
            state = absorb(state, scores, rate, values_of(ring, step, V))
        release(ring, step)
    q, end = matrix(q_buffers.index(team), Q), gl.minimum(first + ROWS, tokens)
    state = sweep(state, q, K, V, ring, earlier, first, end, rate, positions + 1)
    store_mean(state, out_ptr, (batch, head, first), tokens, heads, DIM)


@gluon.jit(do_not_specialize=["tokens", "heads", "group", "columns"])
def attend_above_in_teams(Q, K, V, thresholds_ptr, out_ptr, tokens, heads, group, columns, scale, DIM: gl.constexpr):
    """A program two tiles of one head's queries. thresholds: [heads, columns]. out: [batch, tokens, heads, DIM]."""
    sources, place = (Q, K, V), place_of(tokens, heads, group, TEAMS * ROWS)
    queries, ring = (buffers_for(Q, TEAMS), barriers(TEAMS, 1)), new_ring(K, V, _STAGES)
    shared = sources, queries, ring, place, thresholds_ptr, out_ptr, tokens, heads, columns, scale
    gl.warp_specialize(
        [
            (consume, (shared, gl.constexpr(0), DIM)),
            (consume, (shared, gl.constexpr(1), DIM)),
            (produce, (sources, queries, ring, place, tokens, group)),
        ],
        [4, 1],
        [240, 24],
    )


def forward(q: Tensor, k: Tensor, v: Tensor, thresholds: Tensor, scale: float | None) -> list[Tensor]:
    (batch, tokens, heads, dim), out = q.shape, q.new_empty(q.shape)
    attend_above_in_teams[(batch * heads * cdiv(tokens, TEAMS.value * ROWS.value),)](
        *(described(each, count.value, padded(dim)) for each, count in ((q, ROWS), (k, KEYS), (v, KEYS))),
        thresholds.float().contiguous(), out, tokens, heads, heads // k.shape[2], thresholds.shape[1],
        scale_of(q, scale), dim, num_warps=4,
    )  # fmt: skip
    return [out]

"""Hopper's kernel, in Gluon: a warp loads, and two teams take 64 queries each, first far keys and then near ones.

In FP8 a step's exponentials take as long as both its products, so nothing may wait for anything else. A team weighs
one step's scores while the tensor cores multiply the weights of the step before, and then serve the other team. A
thread holds 64 each of scores, products and sums, and its weights in 16 registers more.

A near step has half the keys at twice the bytes, so both kinds pass through one ring.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from burnish.codegen.sizes import cdiv, padded
from burnish.ops.attention.reference import scale_of
from burnish.ops.attention.ring import (
    HALF_DEPTH,
    TEAMS,
    await_step,
    barriers,
    buffers_for,
    by_rows_of,
    copy,
    described,
    fill,
    keys_of,
    matrix,
    new_ring,
    place_of,
    release,
    store_mean,
    sums_layout,
    sweep,
    sync_threads,
    values_of,
)
from burnish.ops.attention.softmax import FP8_HEADROOM, weigh
from burnish.ops.attention.tiles import rate_of
from burnish.ops.fp8_attention.narrowing import TILE, narrowed, scale_at

ROWS, NEAR_KEYS = gl.constexpr(64), gl.constexpr(64)
_STAGES = gl.constexpr(5)  # a team holds up to four, and this is as many as fit
_FP8_DEPTH = gl.constexpr(32)  # of a product's instruction
_ROUND_FOUR = gl.constexpr("""{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}""")


@gluon.jit
def produce(sources, queries, ring, place, group, span):
    Q, K, V, far_K, far_V = sources
    batch, head, first = place
    q_buffers, landed = queries
    near, near_end, far_steps = span
    for team in gl.static_range(TEAMS):
        mbarrier.expect(landed.index(team), Q.block_type.nbytes)
        copy(Q, [batch, head, first + team * ROWS, 0], landed.index(team), q_buffers.index(team))
    kv_head = head // group
    for step in range(far_steps):
        tile = far_tile(step, span)
        v_row = tile * far_V.block_type.shape[2]
        fill(ring, step, far_K, [batch, kv_head, tile * TILE, 0], far_V, [batch, kv_head, v_row, 0])
    for key in range(near, near_end, NEAR_KEYS):
        fill(ring, far_steps + (key - near) // NEAR_KEYS, K, [batch, kv_head, key, 0], V, [batch, kv_head, key, 0])


@gluon.jit
def far_tile(step, span):
    near, near_end, _ = span
    return gl.where(step * TILE < near, step, step + (near_end - near) // TILE)


@gluon.jit
def start_product(left, right):
    """From zero, since Hopper adds FP8 products with 14 bits, and a long sum there would drop its small terms."""
    COLS: gl.constexpr = right.shape[1]
    unused = gl.zeros([ROWS, COLS], gl.float32, sums_layout(COLS, _FP8_DEPTH))
    return hopper.warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def weigh_far(top, scores, rate, step, span, tokens, OVERHANGS: gl.constexpr):
    if OVERHANGS:
        keys = far_tile(step, span) * TILE + gl.arange(0, TILE, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(keys[None, :] < tokens, scores, float("-inf"))
    return weigh(top, scores, rate, FP8_HEADROOM)


@gluon.jit
def packed(weights):
    """Words [ROWS, TILE / 4] of four weights each. As a tensor of FP8, a loop would carry a register for each byte."""
    ordered = weights.reshape([ROWS, TILE // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))  # as `in_operand_order` does
    even, odd = ordered.reshape([ROWS, TILE // 4, 2, 2]).split()
    first, third = even.split()
    second, fourth = odd.split()
    return gl.inline_asm_elementwise(_ROUND_FOUR, "=r,f,f,f,f", [first, second, third, fourth], gl.int32, True, 1)


@gluon.jit
def as_operand(words, SUMS: gl.constexpr):
    """It costs no instruction."""
    spread = gl.join(gl.join(words, words), gl.join(words, words)).reshape([ROWS, TILE])
    spread = gl.convert_layout(spread, gl.DotOperandLayout(0, SUMS, 4), assert_trivial=True)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [spread], gl.float8e4nv, True, 4)


@gluon.jit
def attend_far(q, K, V, ring, span, tokens, rate, OVERHANGS: gl.constexpr):
    """The state after the far keys."""
    PADDED: gl.constexpr = q.shape[1]
    SUMS: gl.constexpr = sums_layout(PADDED, _FP8_DEPTH)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums_layout(TILE, _FP8_DEPTH))
    sums, steps = gl.zeros([ROWS, PADDED], gl.float32, SUMS), span[2]
    top, total = gl.full([ROWS], float("-inf"), gl.float32, BY_ROW), gl.zeros([ROWS], gl.float32, BY_ROW)
    if steps > 0:
        await_step(ring, 0)
        scores = hopper.warpgroup_mma_wait(0, [start_product(q, keys_of(ring, 0, K))])
        weights, decay, top = weigh_far(top, scores, rate, 0, span, tokens, OVERHANGS)
        words, total = packed(weights), gl.sum(weights, 1)
        await_step(ring, 1)  # a near step follows the last far one
        for step in range(1, steps):
            scoring = start_product(q, keys_of(ring, step, K))
            summing = start_product(as_operand(words, SUMS), values_of(ring, step - 1, V).permute((1, 0)))
            release(ring, step - 2)
            scores = hopper.warpgroup_mma_wait(1, [scoring])
            weights, next_decay, top = weigh_far(top, scores, rate, step, span, tokens, OVERHANGS)
            total = total * next_decay + gl.sum(weights, 1)
            await_step(ring, step + 1)  # its loop also keeps ptxas from moving the next wait ahead of the exponentials
            product, weights = hopper.warpgroup_mma_wait(0, [summing, weights])
            sums = sums * by_rows_of(decay, sums)[:, None] + product
            words, decay = packed(weights), next_decay
        summing = start_product(as_operand(words, SUMS), values_of(ring, steps - 1, V).permute((1, 0)))
        release(ring, steps - 2)
        sums = sums * by_rows_of(decay, sums)[:, None] + hopper.warpgroup_mma_wait(0, [summing])
        release(ring, steps - 1)
    return sums, top, total


@gluon.jit
def consume(shared, team, DIM: gl.constexpr, CAUSAL: gl.constexpr, OVERHANGS: gl.constexpr):
    sources, queries, ring, place, span, scales, out_ptr, tokens, heads, rate = shared
    Q, K, V, far_K, far_V = sources
    batch, head, first = place
    q_buffers, landed = queries
    q_scale, k_scale, v_scale = scales
    first += team * ROWS
    mbarrier.wait(landed.index(team), 0)
    q = matrix(q_buffers.index(team), Q)
    LINES: gl.constexpr = gl.BlockedLayout([1, 16], [16, 2], [4, 1], [1, 0])
    rounded = (q.load(LINES).to(gl.float32) * gl.div_rn(1.0, q_scale)).to(gl.float8e4nv)
    far_q = gl.allocate_shared_memory(gl.float8e4nv, q.shape, gl.NVMMASharedLayout(q.shape[1], 8), rounded)
    hopper.fence_async_shared()
    sync_threads()

    far_rate = rate * (q_scale * k_scale)
    sums, top, total = attend_far(far_q, far_K, far_V, ring, span, tokens, far_rate, OVERHANGS)

    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums_layout(NEAR_KEYS, HALF_DEPTH))
    sums = gl.convert_layout(sums * (v_scale / 2**FP8_HEADROOM), sums_layout(q.shape[1], HALF_DEPTH))
    state = sums, gl.convert_layout(top, BY_ROW), gl.convert_layout(total / 2**FP8_HEADROOM, BY_ROW)
    near, near_end, far_steps = span
    ends = first + 1 + gl.arange(0, ROWS, BY_ROW) if CAUSAL else gl.full([ROWS], tokens, gl.int32, BY_ROW)
    state = sweep(state, q, K, V, ring, far_steps, near, near_end, rate, ends)
    store_mean(state, out_ptr, (batch, head, first), tokens, heads, DIM)


@gluon.jit(do_not_specialize=["tokens", "heads", "group", "precise_tiles"])
def attend_overlapped(
    Q, K, V, far_K, far_V, peaks_ptr, out_ptr, tokens, heads, group, precise_tiles, rate,
    DIM: gl.constexpr, CAUSAL: gl.constexpr, OVERHANGS: gl.constexpr,
):  # fmt: skip
    """A program a tile of one head's queries. It rounds them itself, and `narrowed` gives the rest.

    A span is the first near key, the end of those, and the number of far steps.
    """
    batch, head, first = place_of(tokens, heads, group, TILE)
    count, tile, kv_heads = gl.cdiv(tokens, TILE), first // TILE, heads // group
    near = gl.maximum(tile + 1 - precise_tiles, 0)
    near_end = tile + 1 if CAUSAL else gl.minimum(tile + precise_tiles, count)
    span = near * TILE, near_end * TILE, near if CAUSAL else near + count - near_end
    peaks_ptr += batch * (heads + 2 * kv_heads)
    k_peak = peaks_ptr + heads + head // group
    scales = scale_at(peaks_ptr + head), scale_at(k_peak), scale_at(k_peak + kv_heads)

    sources, place = (Q, K, V, far_K, far_V), (batch, head, first)
    queries = buffers_for(Q, TEAMS), barriers(TEAMS, 1)
    ring = new_ring(K, far_V, _STAGES)
    shared = sources, queries, ring, place, span, scales, out_ptr, tokens, heads, rate
    gl.warp_specialize(
        [
            (consume, (shared, gl.constexpr(0), DIM, CAUSAL, OVERHANGS)),
            (consume, (shared, gl.constexpr(1), DIM, CAUSAL, OVERHANGS)),
            (produce, (sources, queries, ring, place, group, span)),
        ],
        [4, 1],
        [240, 24],
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, precise_tiles: int, format: str
) -> list[Tensor]:
    (batch, tokens, heads, dim), out, tile = q.shape, q.new_empty(q.shape), TILE.value
    channels, count = max(padded(dim), _FP8_DEPTH.value), cdiv(tokens, tile)
    peaks, far_k, far_v = narrowed(q, k, v, channels)
    attend_overlapped[(batch * heads * count,)](
        described(q, ROWS.value, channels), *(described(each, NEAR_KEYS.value, channels) for each in (k, v)),
        described(far_k, tile, channels), described(far_v, channels, tile), peaks, out,
        tokens, heads, heads // k.shape[2], min(precise_tiles, count), rate_of(scale_of(q, scale)),
        dim, causal, not causal and tokens % tile > 0, num_warps=4,
    )  # fmt: skip
    return [out]

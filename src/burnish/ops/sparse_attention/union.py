"""The kernel for a team's union of single tokens, where each key has an address and a mask of its own.

Its time goes into instructions, so its loop has few. A union is filled up to whole steps with a token that exists, so
no load needs a bound. A row's mask is two words a step, which know of causality already.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from burnish.ops.attention.softmax import absorb, fresh, store_result
from burnish.ops.attention.tiles import load_rows, locate


@triton.jit
def load_tokens(start_ptr, tokens, PITCH: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr):
    cols = tl.arange(0, PADDED)[None, :]
    pointers = (start_ptr + cols) + (tokens.to(tl.uint32).to(tl.int64) * PITCH)[:, None]
    return tl.load(pointers) if DIM == PADDED else tl.load(pointers, cols < DIM, 0.0)


@triton.jit(do_not_specialize=["queries", "kv_heads", "list_heads", "places"])
def attend_union(
    Q, K, V, teams, out_ptr, lse_ptr, queries, kv_heads, list_heads, places, room, rate,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, K_PITCH: tl.constexpr, V_PITCH: tl.constexpr,
    TEAM: tl.constexpr, HEADS: tl.constexpr, MAIN: tl.constexpr, STRIP: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Writes out [batch, queries, heads, WIDTH] and its lse, for the teams that have a union.

    A tile's rows are HEADS heads of each member. MAIN and STRIP are the depth and the width, padded.
    """
    order_ptr, sizes_ptr, tokens_ptr, _, masks_ptr = teams
    sequence, count = tl.program_id(0) // (places // TEAM), places // TEAM
    batch, kv_head = sequence // kv_heads, sequence % kv_heads
    team = (batch * list_heads + kv_head % list_heads).to(tl.int64) * count + tl.program_id(0) % count
    size = tl.load(sizes_ptr + team)
    if size < 0:
        return
    members, in_group = tl.arange(0, TEAM * HEADS) // HEADS, tl.arange(0, TEAM * HEADS) % HEADS
    query, heads, entries = tl.load(order_ptr + team * TEAM + members), kv_head * GROUP + in_group, tl.arange(0, STEP)
    is_row = (query < queries) & (in_group < GROUP)
    q = load_rows(locate(Q, batch, query, heads), is_row, tl.arange(0, MAIN), DEPTH)
    k_ptr, v_ptr = locate(K, batch, 0, kv_head), locate(V, batch, 0, kv_head)
    tokens_ptr += team * room
    masks_ptr = masks_ptr.to(tl.pointer_type(tl.int64)) + team * (room // STEP * TEAM)

    state, last = fresh(TEAM * HEADS, STRIP), tl.maximum(tl.cdiv(size, STEP) - 1, 0)
    tokens = tl.load(tokens_ptr + entries)
    for step in range(tl.cdiv(size, STEP)):
        k, v = load_tokens(k_ptr, tokens, K_PITCH, DEPTH, MAIN), load_tokens(v_ptr, tokens, V_PITCH, WIDTH, STRIP)
        tokens = tl.load(tokens_ptr + tl.minimum(step + 1, last) * STEP + entries)
        mask = tl.load(masks_ptr + step * TEAM + members)
        words = tl.where(entries[None, :] < 32, mask.to(tl.int32)[:, None], (mask >> 32).to(tl.int32)[:, None])
        is_seen = words >> (entries & 6)[None, :] & (1 << (entries & 25))[None, :] != 0
        state = absorb(state, tl.where(is_seen, tl.dot(q, k.T), float("-inf")), rate, v, False)

    rows = (batch.to(tl.int64) * queries + query) * (kv_heads * GROUP) + heads
    store_result(state, out_ptr, lse_ptr, rows, is_row, tl.arange(0, STRIP), WIDTH)

"""Sizes the tiles, and launches the kernel for lone queries and for teams."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.codegen.sizes import LEAST_TILE, cdiv, next_power_of_2, padded
from burnish.ops.attention import tiles
from burnish.ops.attention.declaring import WIDEST_HEAD
from burnish.ops.attention.reference import scale_of
from burnish.ops.attention.softmax import merge
from burnish.ops.attention.tiles import strided
from burnish.ops.declaration import Kernel
from burnish.ops.sparse_attention.gather import attend_list
from burnish.ops.sparse_attention.tails import without_tails
from burnish.ops.sparse_attention.teams import STEP, Teams, plan
from burnish.ops.sparse_attention.union import attend_union

MOST_DEPTH, MOST_WIDTH = 576, 512  # DeepSeek's latent attention

_ROWS = 64  # of one wgmma
_LARGEST_TEAM = 16  # the union of more would hold little that any one of them wants
_MOST_SUMS = 64 * 256  # 128 registers for each thread of four warps
_LEAST_SHARING_QUERIES = 2048  # over batch and heads. Fewer leave the card idle once they are in teams


def team_size(q: Tensor, k: Tensor) -> int:
    """As many queries as fill a tile with their heads. For heads wider than 256, other cards hold only 16 rows."""
    rows = _ROWS if q.shape[3] <= 256 or tiles.has_large_shared_memory() else LEAST_TILE
    return max(1, min(rows // next_power_of_2(q.shape[2] // k.shape[2]), _LARGEST_TEAM))


def may_share(q: Tensor, k: Tensor) -> bool:
    batch, queries, heads, _ = q.shape
    is_many = queries >= _ROWS and batch * queries * k.shape[2] >= _LEAST_SHARING_QUERIES
    return bool(is_many and heads // k.shape[2] < _ROWS)


def _tile(q: Tensor, k: Tensor, v: Tensor, members: int) -> dict[str, int]:
    group, depth, is_large = q.shape[2] // k.shape[2], q.shape[3], tiles.has_large_shared_memory()
    heads = next_power_of_2(group)
    if members == 1:
        heads = min(padded(group), _ROWS if depth <= 256 or is_large else LEAST_TILE)
    main = max(LEAST_TILE, next_power_of_2(depth + 1) // 2)
    rest = padded(depth - main) if depth > main else 0
    strip = min(padded(v.shape[3]), _MOST_SUMS // max(members * heads, 32), MOST_WIDTH if is_large else 128)
    channels = main + rest + strip
    keys = 64 if channels <= 256 else 32 if channels <= 512 and is_large else 16
    shape = {"MEMBERS": members, "HEADS": heads, "KEYS": keys, "MAIN": main, "REST": rest, "STRIP": strip}
    return shape | {"num_warps": 4, "num_stages": 3}  # the indices take a stage of their own


def _attend_unions(
    teams: Teams, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, rate: float, stages: int
) -> None:
    (batch, queries, heads, depth), (kv_heads, width) = q.shape, v.shape[2:]
    (list_heads, count, room), places, group = teams.pages.shape[1:], teams.order.shape[2], heads // kv_heads
    Q, K, V = map(strided, (q, k, v))
    attend_union[(batch * kv_heads * count,)](
        Q, K, V, tuple(teams), out, lse, queries, kv_heads, list_heads, places, room, rate, group, depth, width,
        K[2], V[2], places // count, next_power_of_2(group), padded(depth), padded(width), STEP,
        num_warps=4, num_stages=stages,
    )  # fmt: skip


def attend(
    shares: bool, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, page_size: int,
    causal: bool, scale: float | None, k_scale: Tensor | None = None, v_scale: Tensor | None = None,
    true_mean: bool = False,
) -> None:  # fmt: skip
    """Fills `out` and `lse`, which are contiguous. `true_mean` is explained by `absorb`."""
    (batch, queries, heads, depth), (keys, kv_heads, width), length = q.shape, v.shape[1:], indices.shape[3]
    team, teams = team_size(q, k) if shares else 1, None
    rate = tiles.rate_of(scale_of(q, scale))
    if team > 1:
        is_plain = page_size == 1 and k.dtype == q.dtype and k_scale is None and v_scale is None and not true_mean
        masked = is_plain and max(depth, width) <= WIDEST_HEAD
        teams = plan(indices, cdiv(keys, page_size), team, masked, causal and page_size == 1)
    places, group = teams.order.shape[2] if teams else queries, heads // kv_heads
    cache = [each.view(torch.uint8) if each.itemsize == 1 and not tiles.has_fp8() else each for each in (k, v)]
    scales = [None if each is None else each.expand(k.shape[:3]) for each in (k_scale, v_scale)]
    tensors = [None if each is None else strided(each) for each in (q, *cache, *scales, indices)]

    if teams and teams.masks is not None:
        _attend_unions(teams, out, lse, q, k, v, rate, 3 if tiles.has_large_shared_memory() else 2)
    for members in (team, 1) if teams and teams.masks is None else (1,):
        tile = _tile(q, k, v, members)
        programs = batch * kv_heads * places // members * cdiv(group, tile["HEADS"]) * cdiv(width, tile["STRIP"])
        splits = 1 if teams else tiles.splits_for(programs, cdiv(length * page_size, tile["KEYS"]))
        results = tiles.parts_for(out, splits) if splits > 1 else (out, lse)
        attend_list[(programs * splits,)](
            *tensors, teams[:4] if teams else None, *results, queries, keys, kv_heads, indices.shape[2], places,
            teams.pages.shape[3] // team if teams and members > 1 else length, splits, rate,
            group, depth, width, page_size, team, CAUSAL=causal, TRUE_MEAN=true_mean, **tile,
        )  # fmt: skip
        if splits > 1:
            merge(*results, out, lse)


def outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return [q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(q.shape[:3], dtype=wide)]


def _forward(shares: bool, saves: bool, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *rest: Any) -> list[Tensor]:
    (out, lse), (*options, drop_tail) = outputs(q, k, v), rest
    attend(shares, out, lse, q, k, v, without_tails(indices, drop_tail), *options)
    return [out, lse]


def _declines(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> str | None:
    if q.shape[3] > MOST_DEPTH or v.shape[3] > MOST_WIDTH:
        return f"k and v have {q.shape[3]} and {v.shape[3]} channels, and at most {MOST_DEPTH} and {MOST_WIDTH} fit"
    return None


SHARED, ONE_QUERY = (
    Kernel(name, partial(_forward, shares), declines=_declines)
    for name, shares in (("shared", True), ("one-query", False))
)

"""The declarations, and the functions that users call."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.attention.declaring import (
    HALVES,
    WIDEST_HEAD,
    cost_of,
    declines_wide_heads,
    like_q,
    require_self_attention,
)
from burnish.ops.declaration import Kernel, Op, Peer, moved_bytes
from burnish.ops.native_sparse_attention import band, reference
from burnish.ops.native_sparse_attention.cases import CASES, SELECTION_CASES
from burnish.ops.native_sparse_attention.launch import KERNELS
from burnish.ops.registration import register
from burnish.ops.sparse_attention.launch import may_share

_FORCED = 3  # blocks: the first, the previous and the query's own
_LARGEST_KEY_MAJOR_GROUP = 8  # its parts grow with the group, and a query-major kernel's loads do not


def native_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    g_cmp: Tensor | None = None,
    g_slc: Tensor | None = None,
    g_swa: Tensor | None = None,
    *,
    block_size: int = 64,
    window_size: int = 0,
    scale: float | None = None,
) -> Tensor:
    """Native sparse attention, as fla defines it, for any number of query heads to a head of keys.

        out = g_cmp * attention to the means of complete blocks
            + g_slc * attention to the listed blocks
            + g_swa * attention to the last `window_size` tokens

    q: [batch, tokens, heads, dim]
    k, v: [batch, tokens, kv_heads, dim]
    block_indices: [batch, tokens, kv_heads, count], as `select_blocks` gives them or as `sparse_attention` reads them
    g_cmp, g_slc, g_swa: [batch, tokens, heads]

    Each branch is causal and has its own softmax. One that sees no key gives zeros. Without `g_cmp` or `g_swa` that
    branch is left out, and without `g_slc` the listed blocks have a gate of 1.

    >>> q, k, v = torch.randn(1, 200, 6, 32), torch.randn(1, 200, 2, 32), torch.randn(1, 200, 2, 32)
    >>> blocks = burnish.ops.select_blocks(q, k, 4, block_size=16)
    >>> gates = torch.rand(3, 1, 200, 6)
    >>> burnish.ops.native_sparse_attention(q, k, v, blocks, *gates, block_size=16, window_size=32).shape
    torch.Size([1, 200, 6, 32])
    """
    return _OP(q, k, v, block_indices, g_cmp, g_slc, g_swa, block_size, window_size, scale)[0]


def select_blocks(q: Tensor, k: Tensor, count: int = 16, *, block_size: int = 64, scale: float | None = None) -> Tensor:
    """The `block_indices` of `native_sparse_attention`: int32 [batch, tokens, kv_heads, count].

    A query gets the first block, its own and the one before. The others are those whose means have most probability,
    summed over the heads of a group. They are in ascending order, and -1 fills the end.

    >>> burnish.ops.select_blocks(torch.randn(1, 80, 4, 8), torch.randn(1, 80, 1, 8), 3, block_size=16)[0, [20, 79], 0]
    tensor([[ 0,  1, -1],
            [ 0,  3,  4]], dtype=torch.int32)
    """
    return _SELECTION(q, k, count, block_size, scale)[0]


def _require_blocks(block_size: int) -> None:
    if block_size < 1:
        raise BurnishError(f"block_size is {block_size}, and must be at least 1.")


def _check(
    q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor, g_cmp: Tensor | None, g_slc: Tensor | None,
    g_swa: Tensor | None, block_size: int, window_size: int, scale: float | None,
) -> None:  # fmt: skip
    require_self_attention(q, k, v, scale)
    require_dtype([torch.int32, torch.int64], block_indices=block_indices)
    meaning = "[batch, tokens, kv_heads, count]"
    require_dimensions(meaning, block_indices=block_indices)
    require_shape(meaning, [*k.shape[:3], block_indices.shape[3]], block_indices=block_indices)
    require_floats(g_cmp=g_cmp, g_slc=g_slc, g_swa=g_swa)
    require_shape("[batch, tokens, heads]", q.shape[:3], g_cmp=g_cmp, g_slc=g_slc, g_swa=g_swa)
    _require_blocks(block_size)
    if window_size < 0 or (window_size > 0) != (g_swa is not None):
        raise BurnishError(f"window_size is {window_size}. It must be positive if g_swa is given, and otherwise 0.")


def _check_selection(q: Tensor, k: Tensor, count: int, block_size: int, scale: float | None) -> None:
    require_self_attention(q, k, k, scale)
    _require_blocks(block_size)
    if count < _FORCED:
        raise BurnishError(f"count is {count}, and must be at least {_FORCED}, since that many blocks are forced.")


def _choose(q: Tensor, k: Tensor, *_: Any) -> Kernel:
    if q.shape[2] // k.shape[2] <= _LARGEST_KEY_MAJOR_GROUP:
        return KERNELS["key-major"]
    return KERNELS["shared" if may_share(q, k) else "one-query"]


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    q, _, _, indices, g_cmp, _, _, block_size, window_size, _ = args
    tokens = max(q.shape[1], 1)
    spans = (min(each, tokens) for each in (indices.shape[3] * block_size, window_size))
    keys = sum(span - span**2 / (2 * tokens) for span in spans) + (g_cmp is not None) * tokens / (2 * block_size)
    return cost_of(args, outputs, backward, keys)


def _selection_cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    q, _, _, block_size, _ = args
    return Cost(moved_bytes(args, outputs, backward), q.numel() * q.shape[1] // block_size, q.dtype)


def _load_fla() -> Callable[..., Any]:
    """Given g_cmp, it selects blocks itself, so it is then timed for more work and its result differs."""
    parallel_nsa = importlib.import_module("fla.ops.nsa").parallel_nsa

    def call(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, *rest: Any) -> Any:
        named = dict(zip(("g_cmp", "g_slc", "g_swa", "block_size", "window_size", "scale"), rest, strict=True))
        return parallel_nsa(q, k, v, block_indices=indices, block_counts=indices.shape[3], **named)

    return call


_OP = register(
    Op(
        reference.native_sparse_attention,
        check=_check,
        outputs=like_q,
        kernels=list(KERNELS.values()),
        choose=_choose,
        cases=CASES,
        cost=_cost,
        peers=[Peer("fla", _load_fla)],
        dtypes=HALVES,
        typed=["q"],
        autocast=["q", "k", "v"],
        compilable=False,
        limits=f"dim ≤ {WIDEST_HEAD}; blocks of 16, 32 or 64n",
        cards=["H100", "H200"],
    )
)

_SELECTOR = Kernel("tiles", band.select, declines=declines_wide_heads)
_SELECTION = register(
    Op(
        reference.select_blocks,
        check=_check_selection,
        outputs=lambda q, k, count, *_: [q.new_empty((*k.shape[:3], count), dtype=torch.int32)],
        kernels=[_SELECTOR],
        choose=lambda *_: _SELECTOR,
        cases=SELECTION_CASES,
        cost=_selection_cost,
        dtypes=HALVES,
        differentiable_outputs=0,
        autocast=["q", "k"],
        compilable=False,
        limits=f"dim ≤ {WIDEST_HEAD}",
        cards=["H100", "H200"],
    )
)

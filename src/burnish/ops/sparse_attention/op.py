"""The declaration, and the function that users call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.attention.declaring import HALVES, cost_of, require_heads
from burnish.ops.declaration import Op
from burnish.ops.registration import register
from burnish.ops.sparse_attention import launch, reference
from burnish.ops.sparse_attention.cases import CASES


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    page_size: int = 1,
    causal: bool = False,
    scale: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
    drop_tail: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over the tokens or pages that each query lists. Similar queries share their loads.

    q: [batch, queries, heads, dim]
    k, v: [batch, keys, kv_heads, dim] and [batch, keys, kv_heads, width], in the dtype of `q` or in float8_e4m3fn
    indices: [batch, queries, kv_heads or 1, count]. Page p is the `page_size` keys from p * page_size on
    k_scale, v_scale: factors that broadcast to [batch, keys, kv_heads]
    drop_tail: lossy. Of so many indices at the end of a list, those are left out that neither adjacent query lists

    An index that names no page, such as -1, is left out. One that is listed twice counts twice. If `causal`, the
    queries are the last of the keys' positions and see no later key. The output is [batch, queries, heads, width].
    With `return_lse` it is paired with the logsumexp [batch, queries, heads]. A query that sees no key gets zeros
    and -inf.

    >>> q, k, v = torch.randn(1, 4, 8, 64), torch.randn(1, 100, 2, 64), torch.randn(1, 100, 2, 64)
    >>> pages = torch.tensor([0, 5, -1]).expand(1, 4, 1, 3)
    >>> burnish.ops.sparse_attention(q, k, v, pages, page_size=16).shape
    torch.Size([1, 4, 8, 64])
    """
    out, lse = _OP(q, k, v, indices, page_size, causal, scale, k_scale, v_scale, drop_tail)
    return (out, lse) if return_lse else out


def _check(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, page_size: int, causal: bool,
    scale: float | None, k_scale: Tensor | None, v_scale: Tensor | None, drop_tail: int,
) -> None:  # fmt: skip
    require_heads(q, k, scale)
    require_dtype([q.dtype, torch.float8_e4m3fn], k=k)
    require_dtype([k.dtype], v=v)
    require_dimensions("[batch, keys, kv_heads, width]", v=v)
    require_shape("[batch, keys, kv_heads, width]", [*k.shape[:3], v.shape[3]], v=v)
    require_dtype([torch.int32, torch.int64], indices=indices)
    require_dimensions("[batch, queries, kv_heads or 1, count]", indices=indices)
    lists = [*q.shape[:2], 1 if indices.shape[2] == 1 else k.shape[2], indices.shape[3]]
    require_shape("[batch, queries, kv_heads or 1, count]", lists, indices=indices)
    if page_size < 1:
        raise BurnishError(f"page_size is {page_size}, and must be at least 1.")
    if drop_tail < 0:
        raise BurnishError(f"drop_tail is {drop_tail}, and must not be negative.")
    require_floats(k_scale=k_scale, v_scale=v_scale)
    for name, each in {"k_scale": k_scale, "v_scale": v_scale}.items():
        sizes = () if each is None else zip(reversed(each.shape), reversed(k.shape[:3]), strict=False)
        if each is not None and (each.dim() > 3 or any(size not in (1, full) for size, full in sizes)):
            raise BurnishError(
                f"{name} has shape {list(each.shape)}, and must broadcast to [batch, keys, kv_heads], "
                f"here {list(k.shape[:3])}."
            )


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """Of the cache, no more is read than the lists can name."""
    q, k, v, indices, page_size, *_ = args
    keys = indices.shape[3] * page_size
    unread = max(0.0, 1 - q.shape[1] * keys / max(k.shape[1], 1))
    whole = cost_of(args, outputs, backward, keys)
    return replace(whole, nbytes=whole.nbytes - int(unread * (k.nbytes + v.nbytes)))


_OP = register(
    Op(
        reference.sparse_attention,
        check=_check,
        outputs=launch.outputs,
        kernels=[launch.SHARED, launch.ONE_QUERY],
        choose=lambda q, k, *_: launch.SHARED if launch.may_share(q, k) else launch.ONE_QUERY,
        cases=CASES,
        cost=_cost,
        dtypes=HALVES,
        typed=["q"],
        compilable=False,
        ragged="indices",
        limits=f"dim ≤ {launch.MOST_DEPTH}, width ≤ {launch.MOST_WIDTH}",
        cards=["H100", "H200"],
    )
)

"""The declaration, and the function that users call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.declaration import Op, Peer, moved_bytes
from burnish.ops.dispatch import first_willing
from burnish.ops.indexer_topk import reference
from burnish.ops.indexer_topk.cases import CASES
from burnish.ops.indexer_topk.launch import TILINGS, outputs
from burnish.ops.registration import register

_KERNELS = [each.kernel for each in TILINGS]


def indexer_topk(
    q: Tensor, k: Tensor, weights: Tensor, top_k: int, causal_ratio: int = 0, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The scores and indices of each query's `top_k` best keys, by DeepSeek's lightning indexer.

        score[s, t] = sum over heads h of weights[s, h] * relu(q[s, h] . k[t])

    q: [batch, queries, heads, depth]
    k: [batch, keys, depth]
    weights: [batch, queries, heads], with any scale already in them
    causal_ratio: if m > 0, query s sees the keys t < (s + 1) // m, as when each key stands for m tokens
    lengths: integers [batch, queries] or [batch, 1]; a query sees only the keys t < its length, as in decoding

    Both results are [batch, queries, top_k], in float32 and int32, and in ascending order of the indices. A query that
    sees too few keys ends with scores of -inf and indices of -1. Ties go to the lower index, and NaN is the best score.

    >>> q, k, weights = torch.ones(1, 3, 1, 1), torch.tensor([[[2.0], [1.0], [3.0]]]), torch.ones(1, 3, 1)
    >>> scores, indices = burnish.ops.indexer_topk(q, k, weights, top_k=2, causal_ratio=1)
    >>> indices.tolist()
    [[[0, -1], [0, 1], [0, 2]]]
    """
    scores, indices = _OP(q, k, weights, top_k, causal_ratio, lengths)
    return scores, indices


def _check(q: Tensor, k: Tensor, weights: Tensor, top_k: int, causal_ratio: int, lengths: Tensor | None) -> None:
    require_floats(q=q, weights=weights)
    require_dtype([q.dtype], k=k)
    require_dtype([torch.int32, torch.int64], lengths=lengths)
    require_dimensions("[batch, queries, heads, depth]", q=q)
    require_dimensions("[batch, keys, depth]", k=k)
    batch, queries, heads, depth = q.shape
    require_shape("[batch, keys, depth]", [batch, k.shape[1], depth], k=k)
    require_shape("[batch, queries, heads]", [batch, queries, heads], weights=weights)
    if lengths is not None and tuple(lengths.shape) != (batch, 1):
        require_shape("[batch, 1] or [batch, queries]", [batch, queries], lengths=lengths)
    if top_k < 1:
        raise BurnishError(f"top_k is {top_k}, and must be at least 1.")
    if not 0 <= causal_ratio < 2**31:
        raise BurnishError(f"causal_ratio is {causal_ratio}, and must be the tokens that a key stands for, or 0.")
    if k.shape[1] > 2**30:
        raise BurnishError(f"k has {k.shape[1]} keys, and the indices serve for 2^30.")


def _cost(args: Sequence[Any], results: Sequence[Tensor], backward: bool) -> Cost:
    q, k, _, _, causal_ratio, lengths = args
    pairs = int(reference.ends_of(q, k, causal_ratio, lengths).sum())
    return Cost(moved_bytes(args, results, backward), 2 * pairs * q.shape[2] * q.shape[3], q.dtype)


def _in_half_precision(
    q: Tensor, k: Tensor, weights: Tensor, top_k: int, causal_ratio: int, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As fast as PyTorch gets, by rounding each head's score and so choosing some wrong keys."""
    scores, indices = outputs(q, k, weights, top_k)
    ends = reference.ends_of(q, k, causal_ratio, lengths)[..., None]
    for rows, count in reference.pieces(q, k, causal_ratio):
        by_head = (q[:, rows].flatten(1, 2) @ k[:, :count].mT).relu_().unflatten(1, (-1, q.shape[2]))
        found = (weights[:, rows, None].to(q.dtype) @ by_head).squeeze(2)
        found.masked_fill_(torch.arange(count, device=q.device) >= ends[:, rows], -math.inf)
        found = found if count >= top_k else F.pad(found, (0, top_k - count), value=-math.inf)
        scores[:, rows], indices[:, rows] = found.topk(top_k, sorted=False)
    return scores, indices.masked_fill_(indices >= ends, -1)


_OP = register(
    Op(
        reference.indexer_topk,
        check=_check,
        outputs=outputs,
        kernels=_KERNELS,
        choose=first_willing(_KERNELS),
        cases=CASES,
        cost=_cost,
        peers=[Peer("torch", lambda: _in_half_precision, "eager in half precision")],
        autocast=("q", "k"),
        compilable=False,
        canonical=reference.without_ties,
        ragged="lengths",
        limits="`top_k` of 2048; 128 heads of 128 channels, 64 heads in fp32",
        cards=["H100", "H200"],
    )
)

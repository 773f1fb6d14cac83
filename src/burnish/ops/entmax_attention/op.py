"""The declaration, and the function that users call."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.declaration import Op, Peer, moved_bytes
from burnish.ops.dispatch import first_willing
from burnish.ops.entmax_attention import reference
from burnish.ops.entmax_attention.cases import CASES
from burnish.ops.entmax_attention.launch import TILINGS
from burnish.ops.registration import register

_KERNELS = [each.kernel for each in TILINGS]


def entmax_attention(
    q: Tensor, k: Tensor, v: Tensor, alpha: float = 1.5, is_causal: bool = False,
    lengths: Tensor | None = None, scale: float | None = None,
) -> Tensor:  # fmt: skip
    """Attention whose weights are alpha-entmax of the scores, so that most are exactly zero.

        weights = relu((alpha - 1) * scale * q . k - tau) ^ (1 / (alpha - 1)), with the tau that makes them sum to 1

    q: [batch, heads, queries, depth]; the output has its shape and dtype
    k, v: [batch, key heads, keys, depth], where neighbouring query heads share a key head
    alpha: from 1.01, which is nearly the softmax, to 2, which is sparsemax
    is_causal: the last query is at the last key
    lengths: integers [batch], if there are as many queries as keys; the tokens from there on are padding
    scale: positive, and 1 / sqrt(depth) unless given

    A query that is padding or sees no key gives zeros. A value that gets no weight must still be finite.

    >>> k, v = torch.tensor([[1.0, 0.5, -1.0], [0.0, 1.0, 2.0]]).view(2, 1, 1, 3, 1)
    >>> burnish.ops.entmax_attention(torch.ones(1, 1, 1, 1), k, v, alpha=2.0).item()  # weights of 0.75, 0.25 and 0
    0.25
    """
    return _OP(q, k, v, alpha, is_causal, lengths, scale)[0]


def _check(
    q: Tensor, k: Tensor, v: Tensor, alpha: float, is_causal: bool, lengths: Tensor | None, scale: float | None
) -> None:
    require_floats(q=q)
    require_dtype([q.dtype], k=k, v=v)
    require_dtype([torch.int32, torch.int64], lengths=lengths)
    require_dimensions("[batch, heads, length, depth]", q=q, k=k)
    (batch, heads, queries, depth), (_, key_heads, keys, _) = q.shape, k.shape
    require_shape("[batch, key heads, keys, depth]", [batch, key_heads, keys, depth], k=k, v=v)
    require_shape("[batch]", [batch], lengths=lengths)
    if key_heads == 0 or heads % key_heads != 0:
        raise BurnishError(f"k has {key_heads} heads, which do not divide the {heads} of q.")
    if lengths is not None and queries != keys:
        raise BurnishError(f"lengths needs as many queries as keys, and there are {queries} and {keys}.")
    if not 1.01 <= alpha <= 2:
        raise BurnishError(f"alpha is {alpha}, and must be from 1.01 to 2. At 1 it would be the softmax.")
    if scale is not None and not 0 < scale < math.inf:
        raise BurnishError(f"scale is {scale}, and must be positive and finite.")


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """Every score that is seen must be computed once. How much more is needed depends on the values, down to none."""
    q, k, _, _, is_causal, lengths, _ = args
    keys = torch.full((len(q),), k.shape[2]) if lengths is None else lengths.cpu().long().clamp(0, k.shape[2])
    queries = keys if lengths is not None else keys.clamp(max=q.shape[2]) if is_causal else q.shape[2]
    pairs = int((queries * keys - is_causal * queries * (queries - 1) // 2).sum())
    return Cost(moved_bytes(args, outputs, backward), 2 * pairs * q.shape[1] * q.shape[3], q.dtype)


def _load_adasplash() -> Callable[..., Any]:
    attend = importlib.import_module("adasplash").adasplash
    return lambda q, k, v, alpha, is_causal, lengths, scale: attend(q, k, v, alpha, is_causal, lengths)


_OP = register(
    Op(
        reference.entmax_attention,
        check=_check,
        outputs=lambda q, *_: [q.new_empty(q.shape)],
        kernels=_KERNELS,
        choose=first_willing(_KERNELS),
        cases=CASES,
        cost=_cost,
        peers=[Peer("adasplash", _load_adasplash)],
        autocast=("q", "k", "v"),
        compilable=False,
        cancelling=("q", "k", "v"),  # a key at the very edge of the support has only a difference of two roundings
        ragged="lengths",
        limits="heads of 128 channels",
        cards=["H100", "H200"],
    )
)

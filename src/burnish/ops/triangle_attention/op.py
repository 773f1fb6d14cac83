"""The declaration, and the function that users call."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.declaration import Op, Peer, moved_bytes
from burnish.ops.dispatch import first_willing
from burnish.ops.registration import register
from burnish.ops.triangle_attention import reference
from burnish.ops.triangle_attention.cases import CASES
from burnish.ops.triangle_attention.launch import TILINGS

_KERNELS = [each.kernel for each in TILINGS]


def triangle_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """AlphaFold's triangle attention, called as cuEquivariance's is.

        out[i, j] = sum over k of softmax(scale * q[i, j] . k[i, k] + bias[j, k]) * v[i, k]

    q: [batch, slices, heads, queries, depth]; the output has its shape and dtype
    k, v: [batch, slices, heads, keys, depth]
    bias: [batch, 1, heads, queries, keys], of any floating dtype
    mask: [batch, slices, 1, 1, keys], true for the keys that count
    scale: 1 / sqrt(depth) unless given

    A query with no key left gives zeros. What hidden keys hold must be finite. For the ending node, pass views of the
    transposed pairs.

    >>> q, k, v = torch.randn(3, 1, 24, 4, 24, 32)
    >>> burnish.ops.triangle_attention(q, k, v, bias=torch.randn(1, 1, 4, 24, 24)).shape
    torch.Size([1, 24, 4, 24, 32])
    """
    return _OP(q, k, v, bias, mask, scale)[0]


def _check(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, scale: float | None) -> None:
    require_floats(q=q, bias=bias)
    require_dtype([q.dtype], k=k, v=v)
    require_dtype([torch.bool], mask=mask)
    require_dimensions("[batch, slices, heads, length, depth]", q=q, k=k)
    (batch, slices, heads, queries, depth), keys = q.shape, k.shape[3]
    require_shape("[batch, slices, heads, keys, depth]", [batch, slices, heads, keys, depth], k=k, v=v)
    require_shape("[batch, 1, heads, queries, keys]", [batch, 1, heads, queries, keys], bias=bias)
    require_shape("[batch, slices, 1, 1, keys]", [batch, slices, 1, 1, keys], mask=mask)
    if bias.dtype is torch.float64 and q.dtype is not torch.float64:
        raise BurnishError("bias is fp64, so q, k and v must be too.")


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """Two products for the keys that count, and five more in a backward that recomputes the scores once."""
    q, k, _, _, mask, _ = args
    share = 1.0 if mask is None or not mask.numel() else float(mask.float().mean())
    flops = 2 * q.numel() * k.shape[3] * share * (7 if backward else 2)
    return Cost(moved_bytes(args, outputs, backward), int(flops), q.dtype)


def _load_trifast() -> Callable[..., Any]:
    attend = importlib.import_module("trifast").triangle_attention

    def call(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor, scale: float | None) -> Any:
        heads_first = (each.transpose(1, 2) for each in (q, k, v))
        return attend(*heads_first, bias.squeeze(1), ~mask[:, :, 0, 0]).transpose(1, 2)

    return call


def _load_cuequivariance() -> Any:
    return importlib.import_module("cuequivariance_torch").triangle_attention


_OP = register(
    Op(
        reference.triangle_attention,
        check=_check,
        outputs=lambda q, *_: [q.new_empty(q.shape)],
        kernels=_KERNELS,
        choose=first_willing(_KERNELS),
        cases=CASES,
        cost=_cost,
        peers=[Peer("trifast", _load_trifast), Peer("cuequivariance_torch", _load_cuequivariance)],
        keeps_outputs=True,
        autocast=("q", "k", "v"),
        compilable=False,
        ragged="mask",
        limits="heads of 128 channels, 64 in fp32",
        cards=["H100", "H200"],
    )
)

"""The declarations, and the functions that users call."""

from functools import partial

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dtype, require_floats, require_shape
from burnish.ops.attention.declaring import HALVES, cost_of, like_q, require_heads
from burnish.ops.declaration import Kernel, Op, memory_bound
from burnish.ops.int4_attention import encode, reference, streamed
from burnish.ops.int4_attention.cases import CASES, QUANTIZING_CASES
from burnish.ops.registration import register


def int4_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds each vector of x [..., dim] to 16 even levels that span its largest magnitude.

    It gives codes [..., dim / 2] as uint8, with the first of two in the low half, and scales [...] in the dtype of x.
    A value is (code - 7.5) * scale. Rotate the vectors first if some channels are much larger than the rest.

    >>> burnish.ops.int4_quantize(torch.tensor([-15.0, 15.0, 1.0, -1.0]))
    (tensor([240, 120], dtype=torch.uint8), tensor(2.))
    """
    codes, scales = _QUANTIZING(x)
    return codes, scales


def int4_attention(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    v: Tensor,
    v_scale: Tensor,
    *,
    mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Causal attention of a few queries over keys and values that `int4_quantize` packed.

    q: [batch, queries, heads, dim], the last of the keys' positions
    k, v: [batch, keys, kv_heads, dim / 2]
    k_scale, v_scale: [batch, keys, kv_heads]
    mask: [batch, queries, keys], True where a key may be seen. A query that sees none gets zeros

    >>> k, v = map(burnish.ops.int4_quantize, torch.randn(2, 1, 100, 2, 64))
    >>> burnish.ops.int4_attention(torch.randn(1, 1, 8, 64), *k, *v).shape
    torch.Size([1, 1, 8, 64])
    """
    return _OP(q, k, k_scale, v, v_scale, mask, scale)[0]


def _check_vectors(x: Tensor) -> None:
    require_floats(x=x)
    if x.dim() == 0 or x.shape[-1] % 2 or x.shape[-1] == 0:
        raise BurnishError(f"x has shape {list(x.shape)}, whose last size must be even and positive.")


def _check(
    q: Tensor, k: Tensor, k_scale: Tensor, v: Tensor, v_scale: Tensor, mask: Tensor | None, scale: float | None
) -> None:
    require_dtype([torch.uint8], k=k, v=v)
    require_heads(q, k, scale, packing=2)
    require_shape("that of k", k.shape, v=v)
    require_dtype([q.dtype], k_scale=k_scale, v_scale=v_scale)
    require_shape("[batch, keys, kv_heads]", k.shape[:3], k_scale=k_scale, v_scale=v_scale)
    require_dtype([torch.bool], mask=mask)
    require_shape("[batch, queries, keys]", [*q.shape[:2], k.shape[1]], mask=mask)


_LIMITS = f"dim ≤ {encode.WIDEST_HEAD}"
_ENCODER = Kernel("vectors", encode.encode, declines=encode.declines)
_QUANTIZING = register(
    Op(
        reference.int4_quantize,
        check=_check_vectors,
        outputs=encode.encoded,
        kernels=[_ENCODER],
        choose=lambda _: _ENCODER,
        cases=QUANTIZING_CASES,
        cost=memory_bound,
        dtypes=HALVES,
        differentiable_outputs=0,
        limits=_LIMITS,
        cards=["H100", "H200"],
    )
)

_KERNELS = [Kernel(f"streamed-{each}", partial(streamed.attend, each), declines=encode.declines) for each in (8, 16)]
_OP = register(
    Op(
        reference.int4_attention,
        check=_check,
        outputs=like_q,
        kernels=_KERNELS,
        choose=lambda *_: _KERNELS[0],
        cases=CASES,
        cost=lambda args, outputs, backward: cost_of(args, outputs, backward, args[1].shape[1]),
        dtypes=HALVES,
        ragged="mask",
        limits=_LIMITS,
        cards=["H100", "H200"],
    )
)

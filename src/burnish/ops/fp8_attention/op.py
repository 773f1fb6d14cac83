"""The declaration with its cases, and the function that users call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.attention import declaring
from burnish.ops.attention.declaring import HALVES, WIDEST_HEAD, Draw, draw_heads, scattered
from burnish.ops.attention.hopper import declines_teams
from burnish.ops.attention.reference import dense
from burnish.ops.declaration import Case, Kernel, Lossy, Op, Peer
from burnish.ops.dispatch import first_willing
from burnish.ops.fp8_attention import reference, two_precisions
from burnish.ops.mx_quantize.reference import BLOCK, FORMATS
from burnish.ops.registration import register


def fp8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    precise_tiles: int = 1,
    format: str = "fp8",
) -> Tensor:
    """Attention with both products in FP8, but for the tiles along the diagonal. It is lossy.

    q: [batch, tokens, heads, dim]
    k, v: [batch, tokens, kv_heads, dim]

    A query meets a key in the inputs' own precision if their tiles of 128 tokens are less than `precise_tiles` apart.
    Elsewhere q, k, v and the weights are e4m3, with a scale for each head. The formats "mxfp8" and "mxfp4" are
    emulated: q and k are rounded as by `mx_quantize`, and multiplied in half precision, so they gain no speed.

    >>> q, k, v = torch.randn(3, 1, 300, 2, 32, dtype=torch.bfloat16)
    >>> burnish.ops.fp8_attention(q, k, v).shape
    torch.Size([1, 300, 2, 32])
    """
    return _OP(q, k, v, causal, scale, precise_tiles, format)[0]


def _check(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, precise_tiles: int, format: str) -> None:
    declaring.require_self_attention(q, k, v, scale)
    if precise_tiles < 1:
        raise BurnishError(f"precise_tiles is {precise_tiles}, and must be at least 1.")
    if format not in (known := ("fp8", *FORMATS)):
        raise BurnishError(f"format is {format!r}, and must be one of {', '.join(map(repr, known))}.")
    if format in FORMATS and q.shape[3] % BLOCK:
        raise BurnishError(f"a head has {q.shape[3]} channels, and {format} needs a multiple of {BLOCK}.")


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """The floor knows the rate of half precision, and an FP8 product takes half that time."""
    q, _, _, causal, *_ = args
    return declaring.cost_of(args, outputs, backward, q.shape[1] / (4 if causal else 2))


def _layer(*sizes: int, dtype: torch.dtype = torch.bfloat16, **options: Any) -> Draw:
    """Values have a mean, as a model's do. A sum that drops small terms would miss it."""

    def draw(sample: Any) -> dict[str, Any]:
        batch, tokens, heads, kv_heads, dim = sizes
        drawn = draw_heads(sample, batch, tokens, heads, kv_heads, dim, dtype)
        return drawn | {"q": drawn["q"] / 4, "k": drawn["k"] * 4, "v": drawn["v"] + 0.125} | options

    return draw


def _overlapped(saves: bool, *args: Any) -> list[Tensor]:
    from burnish.ops.fp8_attention import overlapped  # Gluon is slow to import

    return overlapped.forward(*args)


def _overlapped_declines(*args: Any) -> str | None:
    return "the format is emulated" if args[-1] != "fp8" else declines_teams(*args)


_KERNELS = [
    Kernel("overlapped-freely", _overlapped, declines=_overlapped_declines),
    Kernel("near-and-far", two_precisions.forward, declines=declaring.declines_wide_heads),
]
_OP = register(
    Op(
        reference.fp8_attention,
        check=_check,
        outputs=declaring.like_q,
        kernels=_KERNELS,
        choose=first_willing(_KERNELS),
        cases={
            "odd": Case(_layer(1, 291, 2, 1, 20)),
            "strided": Case(scattered(_layer(2, 270, 1, 1, 32, dtype=torch.float16, causal=False, scale=0.1))),
            "mxfp4": Case(_layer(1, 300, 1, 1, 32, format="mxfp4", precise_tiles=2)),
            "no_tokens": Case(_layer(1, 0, 2, 1, 16)),
            "length_16k": Case(_layer(1, 16384, 8, 2, 128), "model", batched=("q", "k", "v")),
            "too_wide": Case(_layer(1, 8, 1, 1, 256), "beyond"),
        },
        cost=_cost,
        peers=[Peer("torch", lambda: lambda *args: declaring.cudnn(*args[:5]), "dense cuDNN")],
        dtypes=HALVES,
        autocast=["q", "k", "v"],
        compilable=False,
        lossy=Lossy("rounds far tiles to FP8", lambda *args: dense(*args[:5])),
        limits=f"dim ≤ {WIDEST_HEAD}",
        cards=["H100", "H200"],
    )
)

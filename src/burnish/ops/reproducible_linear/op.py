"""The declaration, and the function that users call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_floats, require_shape
from burnish.ops.declaration import Kernel, Op, Peer, moved_bytes
from burnish.ops.registration import register
from burnish.ops.reproducible_linear import ieee, reference, short, tensor_core
from burnish.ops.reproducible_linear.cases import CASES

Tiling = ieee.Tiling | tensor_core.Tiling

_CHOICES: dict[str, Callable[..., Tiling]] = {"ieee": ieee.choose, "tensor_core": tensor_core.choose}


def reproducible_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, mode: str = "ieee") -> Tensor:
    """`F.linear` for x [..., K] and weight [N, K], with the same bits for a row in any batch and at any place in it.

    "ieee" sums in float32 in one fixed order, so that every GPU and CPU gives the same bits too. "tensor_core" is
    faster, and its bits depend on the kind of card. The dtypes may differ, and the result has that of `x`.

    >>> x, weight = torch.randn(64, 1000), torch.randn(8, 1000)
    >>> torch.equal(burnish.ops.reproducible_linear(x, weight)[5], burnish.ops.reproducible_linear(x[5], weight))
    True
    """
    return _OP(x, weight, bias, mode)[0]


def require_mode(mode: str) -> None:
    if mode not in _CHOICES:
        raise BurnishError(f"mode is {mode!r}, and must be {' or '.join(map(repr, _CHOICES))}.")


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, mode: str) -> None:
    require_mode(mode)
    require_floats(x=x, weight=weight, bias=bias)
    require_dimensions("[N, K]", weight=weight)
    require_shape("[..., K]", (*x.shape[:-1], weight.shape[1]), x=x)
    require_shape("[N]", weight.shape[:1], bias=bias)
    if len({each.dtype is torch.float64 for each in (x, weight, bias) if each is not None}) > 1:
        raise BurnishError("Either all of x, weight and bias must be fp64, or none.")


def _kernel(own_mode: str, tiling: Tiling) -> Kernel:
    def forward(saves: bool, x: Tensor, weight: Tensor, bias: Tensor | None, mode: str) -> list[Tensor]:
        return [reference.forward(tiling, x, weight, None if bias is None else bias.contiguous())]

    def declines(x: Tensor, weight: Tensor, bias: Tensor | None, mode: str) -> str | None:
        if mode != own_mode:
            return f"it is for mode {own_mode!r}"
        return None if tiling.fits(x, weight) else "its tile is too large for these dtypes"

    return Kernel(tiling.name, forward, _backward, declines=declines)


def _backward(
    grads: Sequence[Tensor], kept: Sequence[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, mode: str
) -> list[Tensor | None]:
    def product(left: Tensor, right: Tensor, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
        if mode == "ieee" and addend is None and short.takes(right):
            return short.product(left, right, dtype)
        return _tiling(left, right, mode)(left, right, addend, dtype)

    return reference.gradients(product, grads[0], x, weight, bias)


def _tiling(x: Tensor, weight: Tensor, mode: str) -> Tiling:
    return _CHOICES[mode](x, weight, math.prod(x.shape[:-1]))


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    x, weight, _, mode = args
    dtype = torch.float32 if mode == "ieee" else torch.promote_types(x.dtype, weight.dtype)
    return Cost(moved_bytes(args, outputs, backward), (6 if backward else 2) * x.numel() * len(weight), dtype)


def _cublas(x: Tensor, weight: Tensor, bias: Tensor | None, mode: str) -> Tensor:
    """In the mode's precision, and without its promise."""
    dtype = torch.float32 if mode == "ieee" else torch.promote_types(x.dtype, weight.dtype)
    return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)).to(x.dtype)


_KERNELS = {each: _kernel("ieee", each) for each in ieee.TILINGS} | {
    each: _kernel("tensor_core", each) for each in tensor_core.TILINGS
}
_OP = register(
    Op(
        reference.reproducible_linear,
        check=_check,
        outputs=lambda x, weight, *_: [x.new_empty(*x.shape[:-1], weight.shape[0])],
        kernels=list(_KERNELS.values()),
        choose=lambda x, weight, bias, mode: _KERNELS[_tiling(x, weight, mode)],
        cases=CASES,
        cost=_cost,
        peers=[Peer("torch", lambda: _cublas, "cuBLAS")],
        autocast=("x", "weight", "bias"),
        compilable=False,
        cards=["H100", "H200"],
    )
)

"""The declaration, and the function that users call."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_shape
from burnish.ops.declaration import Op, Peer, memory_bound
from burnish.ops.registration import register
from burnish.ops.soft_dtw import reference
from burnish.ops.soft_dtw.cases import CASES
from burnish.ops.soft_dtw.wavefront import WAVEFRONT

_DTYPES = (torch.float32, torch.float64)


def soft_dtw(
    x: Tensor,
    y: Tensor,
    gamma: float = 1.0,
    *,
    bandwidth: int | None = None,
    normalize: bool = False,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
) -> Tensor:
    """The soft-DTW [batch] of x [batch, n, channels] and y [batch, m, channels], under squared distances.

    A `bandwidth` other than None or 0 keeps paths to |i - j| <= bandwidth. A pair without a path gives infinity, and a
    gradient of zero. `normalize` subtracts half of each series' soft-DTW with itself. Steps from a series' length on
    are ignored, and lengths are clamped to the steps that there are. Half types are widened to float32.

    >>> x, y = torch.tensor([[[1.0], [2.0], [3.0]]]), torch.tensor([[[1.0], [2.0], [2.0], [4.0]]])
    >>> burnish.ops.soft_dtw(x, y, gamma=0.01)
    tensor([1.])
    """
    x, y = (each.float() if each.dtype in (torch.float16, torch.bfloat16) else each for each in (x, y))

    def between(left: Tensor, right: Tensor, *lengths: Tensor | None) -> Tensor:
        return _OP(left, right, gamma, int(bandwidth or 0), *lengths)[0]

    if not normalize:
        return between(x, y, x_lengths, y_lengths)
    is_alike = x.dim() == 3 and (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)
    if is_alike and x_lengths is None and y_lengths is None:
        # Three wavefronts side by side take little longer than one.
        xy, xx, yy = between(torch.cat([x, x, y]), torch.cat([y, x, y]), None, None).view(3, len(x)).unbind()
    else:
        xy = between(x, y, x_lengths, y_lengths)
        xx, yy = between(x, x, x_lengths, x_lengths), between(y, y, y_lengths, y_lengths)
    return xy - (xx + yy) / 2


def _check(
    x: Tensor, y: Tensor, gamma: float, bandwidth: int, x_lengths: Tensor | None, y_lengths: Tensor | None
) -> None:
    require_dtype(_DTYPES, x=x)
    require_dtype([x.dtype], y=y)
    require_dtype([torch.int32, torch.int64], x_lengths=x_lengths, y_lengths=y_lengths)
    require_dimensions("[batch, steps, channels]", x=x, y=y)
    require_shape("the batch and channels of x", (x.shape[0], y.shape[1], x.shape[2]), y=y)
    require_shape("[batch]", x.shape[:1], x_lengths=x_lengths, y_lengths=y_lengths)
    if not 0 < gamma < torch.inf:
        raise BurnishError(f"gamma is {gamma}, and must be positive and finite. A tiny one gives plain DTW.")
    if bandwidth < 0:
        raise BurnishError(f"bandwidth is {bandwidth}, and must be positive, or None for no band.")


def _pysdtw() -> Callable[..., Tensor]:
    layer = import_module("pysdtw").SoftDTW

    def call(x: Tensor, y: Tensor, gamma: float, bandwidth: int, *_: Any) -> Any:
        return layer(gamma, bandwidth=bandwidth)(x, y)

    return call


_OP = register(
    Op(
        reference.soft_dtw,
        check=_check,
        outputs=lambda x, *_: [x.new_empty(x.shape[0])],
        kernels=[WAVEFRONT],
        choose=lambda *_: WAVEFRONT,
        cases=CASES,
        cost=memory_bound,
        peers=[Peer("pysdtw", _pysdtw)],
        dtypes=_DTYPES,
        compilable=False,
        ragged="x_lengths",
        cards=["H100", "H200"],
    )
)

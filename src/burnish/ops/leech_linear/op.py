"""The declaration with its cases, and the functions that users call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.declaration import Case, Op, Peer, Sampler, moved_bytes
from burnish.ops.leech_linear import launch, reference
from burnish.ops.leech_linear.layout import words_for
from burnish.ops.leech_linear.quantize import quantize
from burnish.ops.registration import register


def leech_linear(x: Tensor, planes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for the weight that `leech_quantize` rounded. It is meant for a few rows.

    x: [..., K]
    planes: int64 [N, 2 * ceil(K / 48)]
    scales: [N]
    bias: [N], in the dtype of x

    >>> planes, scales = burnish.ops.leech_quantize(torch.randn(64, 96))
    >>> burnish.ops.leech_linear(torch.randn(1, 96), planes, scales).shape
    torch.Size([1, 64])
    """
    return _OP(x, planes, scales, bias)[0]


def leech_quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds each 24 neighbours of weight [N, K] to one of under 2^48 points of the Leech lattice. It is lossy.

    It gives the points' bit planes, 64 bits for each, and a float32 scale for each row. This is plain PyTorch that
    waits for the device, to be run once for a layer.
    """
    require_floats(weight=weight)
    require_dimensions("[N, K]", weight=weight)
    if not weight.float().isfinite().all():
        raise BurnishError("weight has values that are NaN or infinite in float32, and no point stands for those.")
    return quantize(weight.detach())


def leech_dequantize(planes: Tensor, scales: Tensor, in_features: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weight [N, in_features] that `leech_quantize` rounded to. This is plain PyTorch."""
    _check_weight(planes, scales, in_features)
    return (reference.points(planes, in_features) * scales[:, None]).to(dtype)


def _check_weight(planes: Tensor, scales: Tensor, features: int) -> None:
    require_dtype([torch.int64], planes=planes)
    require_floats(scales=scales)
    require_dimensions("[N, words]", planes=planes)
    require_shape("[N, 2 * ceil(K / 48)]", (planes.shape[0], words_for(features)), planes=planes)
    require_shape("[N]", planes.shape[:1], scales=scales)


def _check(x: Tensor, planes: Tensor, scales: Tensor, bias: Tensor | None) -> None:
    require_floats(x=x)
    if x.dim() == 0:
        raise BurnishError("x has no dimension, and must have [..., K].")
    _check_weight(planes, scales, x.shape[-1])
    require_dtype([x.dtype], bias=bias)
    require_shape("[N]", planes.shape[:1], bias=bias)


def _layer(m: int, n: int, k: int, dtype: torch.dtype, has_bias: bool = False) -> Callable[[Sampler], dict[str, Any]]:
    """Random words, which decode as points do."""

    def draw(sample: Sampler) -> dict[str, Any]:
        planes = sample.integers(-(2**63), 2**63 - 1, n, words_for(k), dtype=torch.int64)
        drawn = {"x": sample.normal(m, k, dtype=dtype), "planes": planes, "scales": sample.uniform(1e-3, 4e-3, n)}
        return drawn | {"bias": sample.normal(n, dtype=dtype) / 8 if has_bias else None}

    return draw


def _strided(sample: Sampler) -> dict[str, Any]:
    x, planes, scales, bias = _layer(4, 14, 48, torch.bfloat16, True)(sample).values()
    return {"x": x.view(2, 2, 48)[:, :1, 8:], "planes": planes[::2], "scales": scales[::2], "bias": bias[1::2]}


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    return Cost(moved_bytes(args, outputs, backward), 2 * outputs[0].numel() * args[0].shape[-1], args[0].dtype)


def _dense() -> Callable[..., Tensor]:
    """The weight is made once, outside the timing."""
    weight = functools.lru_cache(1)(leech_dequantize)
    return lambda x, planes, scales, bias: F.linear(x, weight(planes, scales, x.shape[-1], x.dtype), bias)


_OP = register(
    Op(
        reference.leech_linear,
        check=_check,
        outputs=lambda x, planes, *_: [x.new_empty((*x.shape[:-1], planes.shape[0]))],
        kernels=launch.KERNELS,
        choose=launch.choose,
        cases={
            "odd": Case(_layer(9, 35, 205, torch.float16, True)),
            "long": Case(_layer(1, 5, 5000, torch.bfloat16)),
            "strided": Case(_strided),
            "float32": Case(_layer(2, 3, 800, torch.float32, True)),
            "no_rows": Case(_layer(0, 3, 48, torch.float16)),
            "down": Case(_layer(1, 4096, 14336, torch.float16), "model", batched=("x",)),
            "up": Case(_layer(1, 14336, 4096, torch.float16), "model"),
            "eight_rows": Case(_layer(8, 14336, 4096, torch.bfloat16), "model"),
            "prefill": Case(_layer(512, 4096, 4096, torch.bfloat16), "model"),
            "too_long": Case(_layer(1, 1, 2**30, torch.float16), "beyond"),
        },
        cost=_cost,
        peers=[Peer("torch", _dense, "dense cuBLAS")],
        no_gradient=["scales"],
        autocast=["x", "bias"],
        limits=launch.LIMITS,
        cards=["H100", "H200"],
    )
)

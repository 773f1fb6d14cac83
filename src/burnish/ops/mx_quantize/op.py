"""The declaration with its cases, and the functions that users call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dtype, require_floats
from burnish.ops.declaration import Case, Kernel, Op, Sampler, memory_bound
from burnish.ops.mx_quantize import encode, reference
from burnish.ops.mx_quantize.reference import BLOCK, FORMATS
from burnish.ops.registration import register


def mx_quantize(x: Tensor, format: str = "mxfp8") -> tuple[Tensor, Tensor]:
    """Rounds to "mxfp8" (e4m3) or "mxfp4" (e2m1), in which 32 neighbours along the last dimension share a scale.

    It gives the codes and the scales as uint8. They are the bits of float8_e4m3fn or float4_e2m1fn_x2, and of
    float8_e8m0fnu. A scale is the power of two that takes its block's largest magnitude to the format's highest
    exponent. Values round to the nearest even code and saturate. A block that is not all finite becomes NaN.

    >>> codes, scales = burnish.ops.mx_quantize(torch.linspace(0, 31, 32), "mxfp4")
    >>> burnish.ops.mx_dequantize(codes, scales).unique()
    tensor([ 0.,  2.,  4.,  6.,  8., 12., 16., 24.])
    """
    codes, scales = _OP(x, format)
    return codes, scales


def mx_dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values of what `mx_quantize` gave, whose shapes tell the format. This is plain pointwise PyTorch."""
    require_dtype([torch.uint8], codes=codes, scales=scales)
    shapes = [(*scales.shape[:-1], length * each) for length in scales.shape[-1:] for each in (BLOCK, BLOCK // 2)]
    if tuple(codes.shape) not in shapes:
        raise BurnishError(
            f"codes has shape {list(codes.shape)} and scales {list(scales.shape)}. "
            f"Each scale must have {BLOCK} or {BLOCK // 2} bytes along the last dimension."
        )
    return reference.dequantize(codes, scales, dtype)


def _check(x: Tensor, format: str) -> None:
    require_floats(x=x)
    if format not in FORMATS:
        raise BurnishError(f"format is {format!r}, and must be {' or '.join(map(repr, FORMATS))}.")
    if x.dim() == 0 or x.shape[-1] % BLOCK:
        raise BurnishError(f"x has shape {list(x.shape)}, whose last size must be a multiple of {BLOCK}.")


def _rows(rows: int, width: int, format: str, dtype: torch.dtype) -> Callable[[Sampler], dict[str, Any]]:
    def draw(sample: Sampler) -> dict[str, Any]:
        sizes = sample.uniform(-12, 8, rows, 1).exp2()
        return {"x": (sample.normal(width, rows).T * sizes).to(dtype), "format": format}

    return draw


def _dense(format: str) -> Callable[[Sampler], dict[str, Any]]:
    return lambda sample: {"x": sample.normal(16384, 4096, dtype=torch.bfloat16), "format": format}


_KERNEL = Kernel("blocks", encode.forward)
_OP = register(
    Op(
        reference.mx_quantize,
        check=_check,
        outputs=encode.outputs,
        kernels=[_KERNEL],
        choose=lambda *_: _KERNEL,
        cases={
            "odd": Case(_rows(45, 96, "mxfp8", torch.float32)),
            "half": Case(_rows(7, 64, "mxfp8", torch.float16)),
            "nibbles": Case(_rows(45, 96, "mxfp4", torch.bfloat16)),
            "no_rows": Case(_rows(0, 32, "mxfp4", torch.bfloat16)),
            "mxfp4": Case(_dense("mxfp4"), "model", batched=("x",)),
            "mxfp8": Case(_dense("mxfp8"), "model"),
        },
        cost=memory_bound,
        differentiable_outputs=0,
        cards=["H100", "H200"],
    )
)

"""The declaration with its cases, and the function that users call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from burnish.codegen.triton_api import target_arch
from burnish.core.errors import BurnishError
from burnish.core.tensors import dtype_name
from burnish.ops.arguments import require_floats
from burnish.ops.attention.tiles import has_fp8
from burnish.ops.declaration import Case, Kernel, Op, Sampler, memory_bound
from burnish.ops.registration import register
from burnish.ops.rowwise_quantize import encode, reference

_E4M3 = torch.float8_e4m3fn


def rowwise_quantize(x: Tensor, dtype: torch.dtype = _E4M3) -> tuple[Tensor, Tensor]:
    """Codes of float8_e4m3fn or int8 in the shape of x, and float32 scales [..., 1], as `scaled_matmul` takes them.

    A scale takes its row's largest magnitude to 448 or 127. Values round to the nearest even code. A row that is not
    all finite gets the scale NaN and the codes 0.

    >>> burnish.ops.rowwise_quantize(torch.tensor([[254.0, -5.0, 7.0]]), torch.int8)
    (tensor([[127,  -2,   4]], dtype=torch.int8), tensor([[2.]]))
    """
    codes, scales = _OP(x, dtype)
    return codes, scales


def _check(x: Tensor, dtype: torch.dtype) -> None:
    require_floats(x=x)
    if dtype not in reference.LARGEST:
        raise BurnishError(f"dtype is {dtype_name(dtype)}, and must be torch.float8_e4m3fn or torch.int8.")
    if x.dim() == 0:
        raise BurnishError("x has no dimension, and must have [..., width].")


def _declines(x: Tensor, dtype: torch.dtype) -> str | None:
    if x.shape[-1] >= 2**30:
        return "a row reaches 2^30 values"
    return None if dtype is torch.int8 or has_fp8() else f"FP8 needs sm_89 or newer, and this is sm_{target_arch()}"


def _rows(count: int, width: int, dtype: torch.dtype, to: torch.dtype) -> Callable[[Sampler], dict[str, Any]]:
    return lambda sample: {
        "x": (sample.normal(count, width) * sample.uniform(-9, 9, count, 1).exp2()).to(dtype),
        "dtype": to,
    }


def _extreme(sample: Sampler) -> dict[str, Any]:
    sizes = torch.tensor([0, 1e-42, 1e-36, 1e37, torch.inf, torch.nan], device=sample.device)
    return {"x": (sample.normal(9, 2, 6) * sizes).permute(2, 1, 0), "dtype": torch.int8}


_KERNEL = Kernel("rows", encode.forward, declines=_declines)
_OP = register(
    Op(
        reference.rowwise_quantize,
        check=_check,
        outputs=encode.outputs,
        kernels=[_KERNEL],
        choose=lambda *_: _KERNEL,
        cases={
            "odd": Case(_rows(21, 101, torch.bfloat16, _E4M3)),
            "long": Case(_rows(2, 33000, torch.float16, torch.int8)),
            "extreme": Case(_extreme),
            "no_width": Case(_rows(3, 0, torch.float32, torch.int8)),
            "fp8": Case(_rows(16384, 4096, torch.bfloat16, _E4M3), "model", batched=("x",)),
            "int8": Case(_rows(4096, 14336, torch.bfloat16, torch.int8), "model"),
            "too_long": Case(_rows(1, 2**30, torch.bfloat16, torch.int8), "beyond"),
        },
        cost=memory_bound,
        differentiable_outputs=2,  # so that a gradient through it is an error, and is not lost in silence
        canonical=lambda args, outputs: [outputs[0].view(torch.uint8), outputs[1]],
        limits="rows of under 2^30; FP8 from sm_89",
        cards=["H100", "H200"],
    )
)

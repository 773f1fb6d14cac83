"""Hands the stored tensors to the kernels."""

from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.ops.cuda_source import CudaSource
from burnish.ops.four_bit.products import Format, aligned
from burnish.ops.int4_linear import teams
from burnish.ops.int4_linear.reference import ZERO_OFFSETS, inputs_in_group

_DEQUANTIZE = CudaSource.read(
    "burnish.ops", "four_bit/eights.cuh", "int4_linear/layout.cuh", "int4_linear/dequantize.cu"
)


def _dequantize(
    x: Tensor, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None, format: str, size: int, _: object
) -> Tensor:
    inputs, (groups, outputs) = x.shape[-1], scales.shape
    out = x.new_empty(inputs, outputs)
    _DEQUANTIZE.launch(
        "int4_dequantize",
        cdiv(cdiv(inputs, 8) * outputs // 8, 256),
        256,
        *map(aligned, (qweight, qzeros, scales, g_idx)),
        *(out, outputs, inputs, groups, ZERO_OFFSETS[format]),
        Real=x.dtype,
        Scale=scales.dtype,
        AWQ=format == "awq",
        GROUP=inputs_in_group(size, inputs),
    )
    return out.T


def _teams_decline(
    x: Tensor, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None, format: str, size: int, _: object
) -> str | None:
    if g_idx is not None:
        return "with g_idx, neighbouring inputs do not share a scale"
    if inputs_in_group(size, x.shape[-1]) % 32:
        return "the group size must be a multiple of 32"
    return "AWQ's outputs must be a multiple of 32" if format == "awq" and scales.shape[1] % 32 else None


FORMAT = Format(_dequantize, teams.FORWARDS, _teams_decline)

"""The declarations, and the functions that users call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.core.errors import BurnishError
from burnish.core.tensors import dtype_name
from burnish.ops.arguments import require_dtype, require_floats, require_shape
from burnish.ops.declaration import FLOATS, Kernel, Op, memory_bound
from burnish.ops.four_bit.products import by_rows, cost
from burnish.ops.nf4 import launch, peers, reference
from burnish.ops.nf4.cases import CASES, DEQUANTIZING_CASES
from burnish.ops.nf4.reference import NESTED_BLOCKSIZE, resolved
from burnish.ops.registration import register


def nf4_dequantize(
    weight: Tensor,
    absmax: Tensor,
    shape: Sequence[int],
    *,
    blocksize: int = 64,
    nested_absmax: Tensor | None = None,
    nested_quant_map: Tensor | None = None,
    nested_offset: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The values of a tensor that bitsandbytes quantized to NF4. The arguments are named as in its checkpoints.

    weight: uint8 of any shape, two codes a byte with the first in the high half
    absmax: [blocks], a scale for every `blocksize` values. It is float32, or with double quantization uint8
    shape: of the result. One size may be -1
    nested_absmax [blocks / 256], nested_quant_map [256], nested_offset []: float32, with double quantization

    >>> weight = torch.tensor([0x0F, 0x7C], dtype=torch.uint8)
    >>> burnish.ops.nf4_dequantize(weight, torch.tensor([2.0]), [4])
    tensor([-2.0000,  2.0000,  0.0000,  0.8814])
    """
    return _DEQUANTIZE(absmax, weight, list(shape), blocksize, nested_absmax, nested_quant_map, nested_offset, dtype)[0]


def nf4_linear(
    x: Tensor,
    weight: Tensor,
    absmax: Tensor,
    out_features: int,
    *,
    blocksize: int = 64,
    nested_absmax: Tensor | None = None,
    nested_quant_map: Tensor | None = None,
    nested_offset: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """x [..., inputs] times NF4 weights [out_features, inputs], which are given as for `nf4_dequantize`.

    Only x and the bias get gradients. The backward dequantizes again, so no weights of 16 bits are kept for it.

    >>> weight = torch.tensor([0xFF, 0x0F], dtype=torch.uint8)  # [[1, 1], [-1, 1]]
    >>> burnish.ops.nf4_linear(torch.tensor([1.0, 3.0]), weight, torch.tensor([0.5]), 2)
    tensor([2., 1.])
    """
    return _LINEAR(x, weight, absmax, out_features, blocksize, nested_absmax, nested_quant_map, nested_offset, bias)[0]


def require_blocksize(blocksize: int) -> None:
    if blocksize not in (32, 64, 128, 256, 512, 1024, 2048, 4096):
        raise BurnishError(f"blocksize is {blocksize}, and must be a power of two from 32 to 4096.")


def check_stored(
    absmax: Tensor,
    weight: Tensor,
    shape: Sequence[int],
    blocksize: int,
    *nested: Tensor | None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """`dtype` is that of the values. A model that is judged in float64 has its scales widened too."""
    require_dtype([torch.uint8], weight=weight)
    require_blocksize(blocksize)
    count = math.prod(shape)
    if any(size < 0 for size in shape) or weight.numel() != cdiv(count, 2):
        raise BurnishError(f"weight has {weight.numel()} bytes of two codes, which do not make shape {list(shape)}.")
    blocks = cdiv(count, blocksize)
    require_shape(f"a scale for every {blocksize} values", [blocks], absmax=absmax)
    if any((each is None) == (absmax.dtype is torch.uint8) for each in nested):
        raise BurnishError(
            f"absmax is {dtype_name(absmax.dtype)}. Double quantization has it in uint8, with nested_absmax, "
            "nested_quant_map and nested_offset. Otherwise it is float32, with none of the three."
        )
    scales, levels, offset = nested
    floats = [torch.float32, torch.float64] if dtype is torch.float64 else [torch.float32]
    require_dtype([*floats, torch.uint8], absmax=absmax)
    require_dtype(floats, nested_absmax=scales, nested_quant_map=levels, nested_offset=offset)
    require_shape(
        f"a scale for every {NESTED_BLOCKSIZE} blocks", [cdiv(blocks, NESTED_BLOCKSIZE)], nested_absmax=scales
    )
    require_shape("a level for every byte", [256], nested_quant_map=levels)
    require_shape("no dimensions", [], nested_offset=offset)


def _check_dequantizing(absmax: Tensor, weight: Tensor, shape: Sequence[int], *rest: Any) -> None:
    *stored, dtype = rest
    if dtype not in (*FLOATS, torch.float64):
        raise BurnishError(f"dtype is {dtype_name(dtype)}, and must be fp32, fp16, bf16 or fp64.")
    check_stored(absmax, weight, resolved(shape, weight) if list(shape).count(-1) == 1 else shape, *stored, dtype=dtype)


def _check(x: Tensor, weight: Tensor, absmax: Tensor, out_features: int, *rest: Any) -> None:
    *stored, bias = rest
    require_floats(x=x)
    if x.dim() == 0:
        raise BurnishError("x has no dimensions, and must have [..., inputs].")
    check_stored(absmax, weight, [out_features, x.shape[-1]], *stored, dtype=x.dtype)
    require_dtype([x.dtype], bias=bias)
    require_shape("[out_features]", [out_features], bias=bias)


def _dequantizer(words: int) -> Kernel:
    return Kernel(f"words-{words}", lambda saves, *args: [launch.dequantize(words, *args)])


_DEQUANTIZERS = [_dequantizer(launch.WORDS), _dequantizer(2 * launch.WORDS)]
_DEQUANTIZE = register(
    Op(
        reference.nf4_dequantize,
        check=_check_dequantizing,
        outputs=lambda absmax, weight, shape, *rest: [weight.new_empty(resolved(shape, weight), dtype=rest[-1])],
        kernels=_DEQUANTIZERS,
        choose=lambda *_: _DEQUANTIZERS[0],
        cases=DEQUANTIZING_CASES,
        cost=memory_bound,
        peers=[peers.DEQUANTIZE],
        dtypes=[torch.float32],
        differentiable_outputs=0,
        cards=["H100", "H200"],
    )
)

_KERNELS = launch.FORMAT.kernels()
_LINEAR = register(
    Op(
        reference.nf4_linear,
        check=_check,
        outputs=lambda x, weight, absmax, out_features, *_: [x.new_empty(*x.shape[:-1], out_features)],
        kernels=_KERNELS,
        choose=by_rows(_KERNELS),
        cases=CASES,
        cost=cost,
        peers=[peers.LINEAR],
        typed=["x"],
        no_gradient=["absmax", "nested_absmax", "nested_quant_map", "nested_offset"],
        autocast=["x", "bias"],
        cards=["H100", "H200"],
    )
)

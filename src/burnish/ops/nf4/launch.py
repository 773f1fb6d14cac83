"""Hands the stored tensors to the kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.ops.cuda_source import CudaSource
from burnish.ops.four_bit.products import Format, aligned
from burnish.ops.nf4 import skinny
from burnish.ops.nf4.reference import resolved

_DEQUANTIZE = CudaSource.read("burnish.ops", "four_bit/eights.cuh", "nf4/layout.cuh", "nf4/dequantize.cu")

WORDS = 4  # that a thread loads before it uses the first


def dequantize(words: int, absmax: Tensor, weight: Tensor, shape: Sequence[int], blocksize: int, *rest: Any) -> Tensor:
    *nested, dtype = rest
    out = weight.new_empty(resolved(shape, weight), dtype=dtype)
    _DEQUANTIZE.launch(
        "nf4_dequantize",
        cdiv(out.numel(), 256 * 8 * words),
        256,
        *(out, out.numel(), *map(aligned, (weight, absmax, *nested))),
        Real=dtype,
        BLOCK=blocksize,
        NESTED=absmax.dtype is torch.uint8,
        WORDS=words,
    )
    return out


def _dequantize(x: Tensor, weight: Tensor, absmax: Tensor, outputs: int, blocksize: int, *rest: Any) -> Tensor:
    return dequantize(WORDS, absmax, weight, (outputs, x.shape[-1]), blocksize, *rest[:-1], x.dtype)


FORMAT = Format(_dequantize, {f"skinny-{each}": partial(skinny.multiply, each) for each in (64, 128)})

"""Launches `short.cu`, which gives the bits of `ieee.cu`."""

import torch
from torch import Tensor

from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.core.tensors import ALIGNMENT_BYTES
from burnish.ops.cuda_source import CudaSource
from burnish.ops.reproducible_linear.reference import RUN

_SOURCE = CudaSource.read("burnish.ops.reproducible_linear", "short.cu")
_THREADS = 128
_MOST_DEPTH = 64  # a thread holds a set of sums for each level of the chains' tree


def takes(weight: Tensor) -> bool:
    """Whether it is short, and the transpose of a matrix that can be read in aligned runs."""
    columns, depth = weight.shape
    is_in_runs = weight.T.is_contiguous() and columns % RUN == 0 and weight.data_ptr() % ALIGNMENT_BYTES == 0
    return depth <= _MOST_DEPTH and is_in_runs


def product(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    (rows, depth), runs = x.shape, len(weight) // RUN
    chains = next_power_of_2(cdiv(depth, RUN))
    out, height = x.new_empty(rows, len(weight), dtype=dtype), 8 if chains == 1 else 4
    _SOURCE.launch(
        "ieee_short", cdiv(rows, height) * cdiv(runs, _THREADS), _THREADS, x, weight, out, rows, runs, depth,
        *x.stride(), Left=x.dtype, Right=weight.dtype, Out=dtype, CHAINS=chains, ROWS=height,
    )  # fmt: skip
    return out

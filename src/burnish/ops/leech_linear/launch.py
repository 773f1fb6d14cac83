"""The kernels' settings, and the choice among them."""

import functools
import math
from importlib.resources import files
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.core.tensors import ALIGNMENT_BYTES
from burnish.ops.cuda_source import CudaSource
from burnish.ops.declaration import Kernel
from burnish.ops.leech_linear.lattice import BASIS, SIDE
from burnish.ops.leech_linear.layout import PLACES

LIMITS = "under 2^30 features"

_ROWS = 8  # of x, that one pass over the weight serves
_MOST_ROWS = 48  # beyond which those passes cost more than writing the weight out and reading it back
_MANY_OUTPUTS = 8192  # which give each of an H100's processors about four blocks


@functools.cache
def _source(name: str) -> CudaSource:
    spread = [sum((word >> i & 1) << PLACES[i] % 32 - 1 - i // 12 for i in range(SIDE)) for word in BASIS]
    table = (
        f"inline uint32 generator(int i) {{ const uint32 all[] = {{{', '.join(map(hex, spread))}}}; return all[i]; }}"
    )
    return CudaSource("\n".join([table, *((files(__package__) / each).read_text() for each in ("point.cuh", name))]))


def _aligned(tensor: Tensor) -> Tensor:
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT_BYTES == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def _gemv(
    tiles: int, warps: int, ahead: int, saves: bool, x: Tensor, planes: Tensor, scales: Tensor, bias: Tensor | None
) -> list[Tensor]:
    out, m, n = x.new_empty((*x.shape[:-1], len(planes))), math.prod(x.shape[:-1]), len(planes)
    x = _aligned(F.pad(x, (0, missing)) if (missing := -x.shape[-1] % 8) else x)
    _source("gemv.cu").launch(
        "leech_gemv", cdiv(m, _ROWS) * cdiv(n, 16 * tiles), 32 * warps,
        x, _aligned(planes), scales.float().contiguous(), bias if bias is None else bias.contiguous(), out,
        m, n, x.shape[-1], Real=x.dtype, TILES=tiles, WARPS=warps, AHEAD=ahead,
    )  # fmt: skip
    return [out]


def _unfolded(saves: bool, x: Tensor, planes: Tensor, scales: Tensor, bias: Tensor | None) -> list[Tensor]:
    n, words = planes.shape
    weight = x.new_empty((n, words * SIDE))
    _source("unfold.cu").launch(
        "leech_unfold", n, 192, planes.contiguous(), scales.float().contiguous(), weight, words, Real=x.dtype
    )
    return [F.linear(x, weight[:, : x.shape[-1]], bias).contiguous()]


def _declines(x: Tensor, planes: Tensor, *_: Any) -> str | None:
    return "a side of the weight reaches 2^30" if max(x.shape[-1], len(planes)) >= 2**30 else None


def _gemv_declines(x: Tensor, *others: Any) -> str | None:
    return "it multiplies in half precision" if x.itemsize != 2 else _declines(x, *others)


KERNELS = _EIGHT_WARPS, _FOUR_WARPS, _WIDE, _UNFOLDED = (
    Kernel("gemv-16-w8", functools.partial(_gemv, 1, 8, 3), declines=_gemv_declines),
    Kernel("gemv-16-w4", functools.partial(_gemv, 1, 4, 3), declines=_gemv_declines),
    Kernel("gemv-32-w8", functools.partial(_gemv, 2, 8, 2), declines=_gemv_declines),
    Kernel("unfolded", _unfolded, declines=_declines),
)


def choose(x: Tensor, planes: Tensor, *_: Any) -> Kernel:
    """With several rows the loads of x weigh as much as the decoding, and a wider block shares them."""
    rows = math.prod(x.shape[:-1])
    if rows > _MOST_ROWS or x.itemsize != 2:
        return _UNFOLDED
    return _WIDE if rows > 2 else _FOUR_WARPS if len(planes) >= _MANY_OUTPUTS else _EIGHT_WARPS

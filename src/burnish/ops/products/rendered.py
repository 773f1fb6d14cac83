"""Renders the matmul template for a call's weights, with the number of rows a run-time value."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from burnish.codegen.matmul.epilogue import Side
from burnish.codegen.matmul.estimate import estimate_us
from burnish.codegen.matmul.frame import Access
from burnish.codegen.matmul.render import render
from burnish.codegen.matmul.space import tilings, variants
from burnish.codegen.matmul.spec import Matmul, Matrix
from burnish.codegen.matmul.tiling import Tiling
from burnish.codegen.sizes import LEAST_TILE, most_shared_bytes, padded
from burnish.codegen.triton_api import target_arch
from burnish.core import source
from burnish.core.device import Card
from burnish.core.tensors import ALIGNMENT_BYTES, TensorSpec

_FEW_ROWS_FAVOUR = (
    0.9  # for the swapped tiled form, which on an H200 was the fastest on 9 of 12 shapes of up to 16 rows
)
_card_of = functools.cache(Card.of)


class Epilogue(NamedTuple):
    lines: tuple[str, ...]
    """Float32 assignments over `product0`, `product1` and `side`. `{exp}` is an exponential that suits the dtype."""
    results: tuple[str, ...]
    """The variables that are stored."""


@dataclass(frozen=True)
class Family:
    """Tilings, of which the estimate's favourite runs. Without a flag, those that the estimate was fitted to."""

    name: str
    pingpong: bool = False
    in_thirds: bool = False

    def declines(self, x: Tensor, *_: object) -> str | None:
        if not (self.pingpong or self.in_thirds):
            return None
        if triton.knobs.runtime.interpret or _card(x.device).arch != 90:
            return "it needs sm_90"
        return "it needs half precision, and a multiple of 8 inputs" if x.itemsize > 2 or x.shape[-1] % 8 else None

    def tiling(self, matmul: Matmul, card: Card) -> Tiling:
        """A product for which the family has none gets a usual one."""
        kind = self.pingpong, self.in_thirds
        own = (each for each in variants(matmul, card) if (each.pingpong, each.in_thirds) == kind)
        return next(own, None) or _usual_tiling(matmul, card)

    def multiply(
        self, epilogue: Epilogue, x: Tensor, weights: Sequence[Tensor], side: Tensor | None = None
    ) -> list[Tensor]:
        """The epilogue's results [..., N] for x [..., K] and weights [N, K]. `side` is [N], or has their shape."""
        (n, k), strides = weights[0].shape, weights[0].stride()
        if weights[-1].stride() != strides or any(each.data_ptr() % ALIGNMENT_BYTES for each in weights):
            weights, strides = [_dense(each) for each in weights], (k, 1)
        rows = x.numel() // k
        given = [_dense(x).view(rows, k), *weights, *(() if side is None else (_dense(side),))]
        side_rank = 0 if side is None else min(side.dim(), 2)
        forward = _forward(
            self, epilogue, _card(x.device), x.dtype, padded(rows), n, k, strides, len(weights), side_rank
        )
        # Not views, which autograd would forbid the caller to change in place.
        return [each.resize_(*x.shape[:-1], n) for each in forward(*given)]


@functools.cache
def _forward(
    family: Family, epilogue: Epilogue, card: Card, dtype: torch.dtype,
    m: int, n: int, k: int, strides: tuple[int, ...], products: int, side_rank: int,
) -> Callable[..., Sequence[Tensor]]:  # fmt: skip
    """For up to `m` rows."""
    inputs = [TensorSpec((m, k), (k, 1), dtype), *[TensorSpec((n, k), strides, dtype)] * products]
    left, *rights = (Matrix(f"in{at}", (1, *each.shape), (0, *each.strides), dtype) for at, each in enumerate(inputs))
    result, each_element = TensorSpec((m, n), (n, 1), dtype), Access((), ((m, n),), ((n, 1),))
    sides = {1: (TensorSpec((n,), (1,), dtype), Access((), (), ((n, 1),))), 2: (result, each_element)}
    loads = (Side(f"in{len(inputs)}", "side", *sides[side_rank]),) if side_rank else ()
    lines = tuple(line.format(exp="tl.exp" if dtype.itemsize < 4 else "libdevice.exp") for line in epilogue.lines)
    stores = tuple(Side(f"out{at}", name, result, each_element) for at, name in enumerate(epilogue.results))
    specs = (*inputs, *(each.spec for each in loads))
    matmul = Matmul(1, m, n, k, (left,), tuple(rights), loads, lines, stores, specs, False, None).with_varying_rows()
    forward: Callable[..., Sequence[Tensor]] = source.load(render(matmul, family.tiling(matmul, card), card)).forward
    return forward


def _usual_tiling(matmul: Matmul, card: Card) -> Tiling:
    def rank(tiling: Tiling) -> tuple[float, int]:
        """Float32 waits for its sums at every step, so of equals it takes the one with the fewest."""
        is_favoured = matmul.m <= LEAST_TILE and tiling.form == "tiled" and tiling.swap
        us = estimate_us(tiling.oriented(matmul), tiling, card) * (_FEW_ROWS_FAVOUR if is_favoured else 1)
        return us, tiling.steps(matmul) if matmul.planes == 2 else 0

    interpreted = triton.knobs.runtime.interpret  # which Gluon cannot be
    best = min((each for each in tilings(matmul, card) if each.form == "tiled" or not interpreted), key=rank)
    # The tiled form holds a whole tile of every result, so with several it would spill on the fewest warps.
    is_crowded = best.form == "tiled" and len(matmul.stores) > 1 and best.block_m * best.block_n >= 128 * 64
    return replace(best, warps=8) if is_crowded else best


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous and aligned. A rendered module keeps the binary of its first call, which counts on that."""
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT_BYTES == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def _card(device: torch.device) -> Card:
    """Tensors that are on no GPU are compiled for, or interpreted: as on this machine's card, or else a typical one."""
    if device.type == "cuda":
        return _card_of(device)
    arch = target_arch()
    if torch.cuda.is_available() and (card := _card_of(torch.device("cuda", torch.cuda.current_device()))).arch == arch:
        return card
    return Card(f"sm_{arch}", arch, 132, most_shared_bytes(arch), 0)

"""Tilings, and the launches of each."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.codegen.triton_api import target_arch
from burnish.core.device import Card
from burnish.core.tensors import ALIGNMENT_BYTES
from burnish.ops.declaration import Kernel
from burnish.ops.fused_experts.backward import gate_gradients, weight_gradients
from burnish.ops.fused_experts.direct import dense_dots, gate_slots, sum_slots
from burnish.ops.fused_experts.routing import MOST_EXPERTS, Ids, Routing, route
from burnish.ops.fused_experts.tiled import dense_sums, multiply_groups, sum_choices
from burnish.ops.fused_experts.waves import STEP_BYTES, Shape, estimated

MOST_DIRECT_SLOTS = 64
_MOST_SLOTS = 2**30  # so that the routing's tables have 32-bit offsets
_BLOCK = 1024  # of a pointwise program: 16 bytes for each thread


@dataclass(frozen=True)
class Job:
    """The constants of one product. Its weights are [experts, all_lines, depth], and its output is `width` wide."""

    all_lines: int
    depth: int
    width: int
    top_k: int
    activation: str | None
    """None unless the lines are a gate's and then an up projection's."""
    lines: int
    """Of a block."""
    step: int
    gathers: bool = True
    """From tokens to sorted rows, or else from sorted rows to slots."""
    is_turned: bool = False
    overlaps: bool = False
    shapes: tuple[Shape, ...] = ()


class Weights(NamedTuple):
    """A stack of matrices, with the functions by which kernels read it. Another format brings its own."""

    dense: Tensor | None
    shape: Sequence[int]
    extras: Any = None
    sums: Any = dense_sums
    dots: Any = dense_dots

    @classmethod
    def of(cls, tensor: Tensor) -> "Weights":
        return cls(tensor, tensor.shape)

    @property
    def strides(self) -> tuple[int, ...] | None:
        return None if self.dense is None else self.dense.stride()

    @property
    def is_turned(self) -> bool:
        return self.dense is not None and self.dense.stride(1) == 1 != self.dense.stride(2)

    def job(self, top_k: int, activation: str | None, *rest: Any) -> Job:
        _, lines, depth = self.shape
        return Job(lines, depth, lines // 2 if activation else lines, top_k, activation, *rest)

    def described(self, job: Job, blocks: int) -> TensorDescriptor | None:
        """For the copy engine, if it can reach them and a shape has so many blocks."""
        if self.dense is None or all(each.blocks != blocks for each in job.shapes):
            return None
        if job.activation:
            stored, box = self.dense.unflatten(1, (2, -1)), [1, 2, job.lines, job.step]
        elif job.is_turned:
            stored, box = self.dense.mT, [1, job.step, blocks * job.lines]
        else:
            stored, box = self.dense, [1, blocks * job.lines, job.step]
        *outer, inner = stored.stride()
        offsets = stored.data_ptr(), *(each * stored.itemsize for each in outer)
        if inner != 1 or 0 in outer or any(each % ALIGNMENT_BYTES for each in offsets):
            return None
        return TensorDescriptor.from_tensor(stored, box)


@dataclass(frozen=True)
class Tiling:
    name: str
    gated: tuple[Shape, ...]
    plain: tuple[Shape, ...]
    """The backward, which mostly has many tokens, takes the last alone."""
    lines: int = 128
    """Of a block. There is a warp for every 16."""
    needs_hopper: bool = True
    """Then the copy engine fetches the weights, and a program has a processor to itself. Else two share one."""
    overlaps: bool = False
    """Whether a tile's first loads are under way while the one before is stored."""

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.name, self.forward, self.backward, _kept, self.declines)

    def declines(self, x: Tensor, w1: Tensor, w2: Tensor, shares: Tensor, *_: Any) -> str | None:
        if self.needs_hopper and (x.itemsize != 2 or target_arch() != 90):
            return "its tiles are sized for half precision on sm_90"
        return too_large(len(w1), shares.numel())

    def multiply(
        self, x: Tensor, weights: Weights, routing: Routing, gathers: bool, activation: str | None = None,
        kept: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Each slot's row of the contiguous x, times its expert's weights."""
        step, shapes = STEP_BYTES // x.itemsize, self.gated if activation else self.plain
        job = weights.job(
            routing.top_k, activation, self.lines, step, gathers, weights.is_turned, self.overlaps, shapes
        )
        sources = [weights.described(job, blocks) if self.needs_hopper else weights.dense for blocks in (1, 2)]
        if self.needs_hopper and not any(sources):
            return PORTABLE.multiply(x, weights, routing, gathers, activation, kept)
        out = x.new_empty(len(routing.slots), job.width)
        multiply_groups[(self.programs(x.device),)](
            aligned(x), *sources, weights.strides, weights.extras, out, kept,
            routing.slots, routing.tiles, routing.tiles.stride(0), job, weights.sums, num_warps=self.lines // 16,
        )  # fmt: skip
        return out

    def programs(self, device: torch.device) -> int:
        return _processors(device) * (1 if self.needs_hopper else 2)

    def mixture(
        self, x: Tensor, w1: Weights, w2: Weights, shares: Tensor, ids: Ids, activation: str, kept: Tensor | None = None
    ) -> Tensor:
        routing = route(ids)
        inner = self.multiply(x.contiguous(), w1, routing, True, activation, kept)
        return _summed(self.multiply(inner, w2, routing, False), ids, shares.contiguous())

    def forward(self, saves: bool, x: Tensor, *rest: Any) -> list[Tensor]:
        kept = _kept(x, *rest) if saves else []
        return [self.mixture(x, *_prepared(*rest), *kept), *kept]

    def backward(self, grads: Sequence[Tensor], kept: Sequence[Tensor], x: Tensor, *rest: Any) -> list[Tensor]:
        (w1, w2, *_), (_, _, shares, ids, activation) = rest, _prepared(*rest)
        tallest, routing, grad = replace(self, plain=self.plain[-1:]), route(ids), grads[0].contiguous()
        inner = tallest.multiply(grad, Weights.of(w2.mT), routing, True)
        slopes, dshares, width = torch.empty_like(kept[0]), shares.new_zeros(shares.shape), inner.shape[1]
        gate_gradients[(len(inner),)](
            inner, kept[0], shares.contiguous(), routing.slots, routing.starts[-1:], slopes, dshares,
            width, min(_BLOCK, next_power_of_2(width)), activation,
        )  # fmt: skip
        dx = _summed(tallest.multiply(slopes, Weights.of(w1.mT), routing, False), ids, None)
        dw1, dw2 = w1.new_empty(w1.shape), w2.new_empty(w2.shape)
        for rows, tokens, out in (slopes, x.contiguous(), dw1), (inner, grad, dw2.mT):
            (experts, lines, hidden), side = out.shape, self.lines
            # Of five stages, two fetch the rows' tokens and three the rows.
            weight_gradients[cdiv(lines, side) * cdiv(hidden, side), experts](
                rows, tokens, routing.slots, routing.starts, out, out.stride(),
                lines, hidden, routing.top_k, side, STEP_BYTES // x.itemsize, num_warps=side // 16, num_stages=5,
            )  # fmt: skip
        return [dx, dw1, dw2, dshares]


def direct_mixture(x: Tensor, w1: Weights, w2: Weights, shares: Tensor, ids: Ids, activation: str) -> Tensor:
    (tokens, top_k), slots = shares.shape, shares.numel()
    up, down = w1.job(top_k, activation, *_direct_tile(w1)), w2.job(top_k, None, *_direct_tile(w2))
    inner, out = x.new_empty(slots, up.width), x.new_empty(x.shape)
    gate_slots[(slots * cdiv(up.width, up.lines),)](
        x.contiguous(), w1.dense, w1.strides, w1.extras, ids, inner, slots, up, w1.dots
    )
    sum_slots[(tokens * cdiv(down.width, down.lines),)](
        inner, w2.dense, w2.strides, w2.extras, ids, shares.contiguous(), out, tokens, down, w2.dots
    )
    return out


def shares_few_experts(experts: int, shares: Tensor) -> bool:
    """Whether so few slots are likely to meet in an expert that sorting them would save nothing."""
    return shares.shape[0] == 1 or 4 * shares.numel() <= experts


def too_large(experts: int, slots: int, most_slots: int = _MOST_SLOTS) -> str | None:
    if experts > MOST_EXPERTS:
        return f"there are {experts} experts, and the kernels take {MOST_EXPERTS}"
    return f"the tokens make {slots} choices, and it takes {most_slots}" if slots > most_slots else None


def aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT_BYTES else tensor


def _direct_tile(weights: Weights) -> tuple[int, int]:
    """Lines and step. Few lines make many programs, and only those keep enough loads in flight."""
    lines = 16 if weights.is_turned else 4
    return lines, min(4096 // lines, next_power_of_2(weights.shape[2]))


@functools.cache
def _processors(device: torch.device) -> int:
    """Without a card, few enough that a program takes several tiles."""
    return Card.of(device).processors if device.type == "cuda" else 2


def _prepared(
    w1: Tensor, w2: Tensor, shares: Tensor, ids: Tensor, activation: str, expert_map: Tensor | None
) -> tuple[Weights, Weights, Tensor, Ids, str]:
    return Weights.of(w1), Weights.of(w2), shares, Ids.of(ids, len(w1), expert_map), activation


def _kept(x: Tensor, w1: Tensor, w2: Tensor, shares: Tensor, *_: Any) -> list[Tensor]:
    """Each row's gate and up projection."""
    return [x.new_empty(shares.numel(), w1.shape[1])]


def _summed(parts: Tensor, ids: Ids, shares: Tensor | None) -> Tensor:
    (tokens, top_k), width = ids.ptr.shape, parts.shape[1]
    out = parts.new_empty(tokens, width)
    sum_choices[tokens, cdiv(width, _BLOCK)](parts, ids, shares, out, top_k, width, _BLOCK)
    return out


def _tiling_for(*args: Any) -> Tiling:
    return next((each for each in TILINGS if not each.declines(*args)), PORTABLE)


def _direct_forward(saves: bool, x: Tensor, *rest: Any) -> list[Tensor]:
    return _tiling_for(x, *rest).forward(True, x, *rest) if saves else [direct_mixture(x, *_prepared(*rest))]


DIRECT = Kernel(
    "direct",
    _direct_forward,
    lambda grads, kept, *args: _tiling_for(*args).backward(grads, kept, *args),
    _kept,
    lambda x, w1, w2, shares, *_: too_large(len(w1), shares.numel(), MOST_DIRECT_SLOTS),
)
"""A call with gradients is tiled all the same."""

_SHORT, _TALL = (estimated(*each, lines=64) for each in [(16, 2, 3), (64, 2, 3)])
PORTABLE = Tiling("portable", (_SHORT, _TALL), (_SHORT, _TALL), lines=64, needs_hopper=False)

_GATED = estimated(16, 2, 5), estimated(64, 2, 4), estimated(128, 2, 4)
_PLAIN = estimated(32, 1, 8), estimated(128, 1, 5), estimated(128, 2, 4)
TILINGS = [
    Tiling("waves-overlapped", _GATED, _PLAIN, overlaps=True),
    Tiling("waves", _GATED, _PLAIN),
    PORTABLE,
]
"""The first that takes a call is shipped."""

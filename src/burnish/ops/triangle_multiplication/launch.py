"""Tilings, and the launches of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.codegen import triton_api
from burnish.codegen.sizes import cdiv
from burnish.ops.declaration import Kernel
from burnish.ops.tile_math import within_reach
from burnish.ops.triangle_multiplication.backward import edge_gradients, update_gradients
from burnish.ops.triangle_multiplication.forward import project_edges, project_update
from burnish.ops.triangle_multiplication.tiles import ALIGNMENT


class Tile(NamedTuple):
    pairs: int
    chunk: int
    """The output channels of a step."""
    warps: int
    stages: int


class _Call:
    """The arguments as the kernels take them."""

    def __init__(self, x: Tensor, direction: str, mask: Tensor | None, *rest: Any) -> None:
        *self.parameters, self.eps = rest
        weights = [each.to(x.dtype).contiguous() for each in self.parameters[:4]]
        vectors = [None if each is None else each.contiguous() for each in self.parameters[4:]]
        self.p_in, self.g_in, self.p_out, self.g_out = zip(weights, vectors[:4], strict=True)
        self.norm_in, self.norm_out = tuple(vectors[4:6]), tuple(vectors[6:])
        self.x, self.mask = within_reach(x), None if mask is None else mask.contiguous()
        self.is_outgoing, self.hidden = direction == "outgoing", weights[2].shape[1]

    def programs(self, tile: Tile) -> int:
        return len(self.x) * _side(self.x) * cdiv(_side(self.x), tile.pairs)

    def launch(self, kernel: Any, tile: Tile, *args: Any, **more: int) -> None:
        (batch, size, _, channels), side = self.x.shape, _side(self.x)
        kernel[(self.programs(tile),)](
            self.x, *args, size, batch * side * side, self.eps, channels, self.hidden, tile.pairs, tile.chunk,
            num_warps=tile.warps, num_stages=tile.stages, **more,
        )  # fmt: skip


@dataclass(frozen=True)
class Tiling:
    name: str
    forward_tile: Tile
    backward_tile: Tile
    most_line_bytes: int
    """Of one pair's channels."""
    needs_hopper: bool = True

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.name, self.forward, self.backward, _planes, self.declines)

    def declines(self, x: Tensor, direction: str, mask: Tensor | None, p_in_weight: Tensor, *_: Any) -> str | None:
        if (width := max(x.shape[3], len(p_in_weight) // 2)) > (most := self.most_line_bytes // x.itemsize):
            return f"a pair has {width} channels, and at most {most} fit in registers"
        if self.needs_hopper and triton_api.target_arch() != 90:
            return "its tiles are sized for sm_90"
        return None

    def forward(self, saves: bool, x: Tensor, *rest: Any) -> list[Tensor]:
        call, (edges, mixed), tile = _Call(x, *rest), _planes(x, *rest), self.forward_tile
        call.launch(project_edges, tile, call.mask, edges, call.norm_in, call.p_in, call.g_in, call.x.stride())
        a, b = edges.chunk(2)
        torch.bmm(*((a, b.mT) if call.is_outgoing else (a.mT, b)), out=mixed)
        kept = [edges, mixed] if saves else []
        del edges, a, b
        out = x.new_empty(x.shape)
        layers = call.norm_in, call.norm_out, call.p_out, call.g_out
        call.launch(project_update, tile, mixed, out, *layers, call.x.stride(), out.stride())
        return [out, *kept]

    def backward(self, grads: Sequence[Tensor], kept: Sequence[Tensor], x: Tensor, *rest: Any) -> list[Tensor | None]:
        call, grad, (edges, mixed), tile = _Call(x, *rest), within_reach(grads[0]), kept, self.backward_tile
        channels, hidden = x.shape[3], call.hidden
        widths = [2 * hidden, 2 * hidden, channels, channels]
        slopes, normed_mixed = (x.new_empty(*x.shape[:3], width) for width in (sum(widths), hidden))
        shares_in, shares_out = (
            x.new_empty(call.programs(tile), 2, n, dtype=torch.float32) for n in (channels, hidden)
        )
        dmixed = torch.empty_like(mixed)
        call.launch(
            update_gradients, tile, mixed, grad, dmixed, slopes, normed_mixed, shares_out,
            call.norm_in, call.norm_out, call.p_out, call.g_out,
            call.x.stride(), grad.stride(), slopes.stride(), normed_mixed.stride(), STAGES=tile.stages,
        )  # fmt: skip
        matrix = slopes.flatten(0, 2)
        dp_out = matrix[:, -channels:].T @ normed_mixed.flatten(0, 2)
        del normed_mixed

        dedges = torch.empty_like(edges)
        (a, b), (da, db) = edges.chunk(2), dedges.chunk(2)
        torch.bmm(*((dmixed, b) if call.is_outgoing else (b, dmixed.mT)), out=da)
        torch.bmm(*((dmixed.mT, a) if call.is_outgoing else (a, dmixed)), out=db)
        del dmixed

        dx, normed = x.new_empty(x.shape), x.new_empty(x.shape)
        call.launch(
            edge_gradients, tile, call.mask, dedges, dx, slopes, normed, shares_in,
            call.norm_in, call.p_in, call.g_in, call.g_out[0], call.x.stride(), dx.stride(), slopes.stride(),
            STAGES=tile.stages,
        )  # fmt: skip
        dp_in, dg_in, dg_out = (matrix[:, :-channels].T @ normed.flatten(0, 2)).split(widths[:3])
        biases: Sequence[Any] = [None] * 4
        if any(each is not None for each in call.parameters[4:8]):
            biases = matrix.sum(0, dtype=torch.float32).split(widths)
        found = dp_in, dg_in, dp_out, dg_out, *biases[:2], biases[3], biases[2], *shares_in.sum(0), *shares_out.sum(0)
        pairs = zip(call.parameters, found, strict=True)
        return [dx, *(each.to(parameter.dtype, copy=True) for parameter, each in pairs if parameter is not None)]


def _side(x: Tensor) -> int:
    step: int = ALIGNMENT.value
    return (x.shape[1] + step - 1) // step * step


def _planes(x: Tensor, direction: str, mask: Tensor | None, p_in_weight: Tensor, *_: Any) -> list[Tensor]:
    """For the edges and for their sums, as batches of matrices."""
    counts = p_in_weight.shape[0], p_in_weight.shape[0] // 2
    return [x.new_empty(count * x.shape[0], _side(x), _side(x)) for count in counts]


# Each program streams all the weights from the cache. Tiles of 128 pairs move fewer bytes, but two of 64 on an SM
# overlap, and are faster.
TILINGS = [
    Tiling("pairs-64", Tile(64, 32, 4, 2), Tile(64, 32, 4, 3), 256),
    Tiling("portable", Tile(32, 16, 4, 2), Tile(16, 16, 4, 2), 512, needs_hopper=False),
]
"""The first that takes a call is shipped."""

"""Tilings, and the launches of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.codegen import triton_api
from burnish.codegen.sizes import cdiv
from burnish.ops.attention.reference import scale_of
from burnish.ops.declaration import Kernel
from burnish.ops.tile_math import within_reach
from burnish.ops.triangle_attention.backward import triangle_deltas, triangle_key_gradients, triangle_query_gradients
from burnish.ops.triangle_attention.forward import triangle_attend
from burnish.ops.triangle_attention.tiles import measure_masks

_PROGRAMS = 528  # of the queries' kernel: four for each SM of Hopper. More would mean more copies of dbias to sum


@dataclass(frozen=True)
class Tile:
    held: int
    """The lines that a program holds."""
    block: int
    """Those of the other side that it takes in a step."""
    warps: int
    stages: int

    @property
    def settings(self) -> dict[str, int]:
        return {"HELD": self.held, "BLOCK": self.block, "STAGES": self.stages, "num_warps": self.warps}


@dataclass(frozen=True)
class Tiling:
    name: str
    forward_tile: Tile
    query_tile: Tile
    key_tile: Tile
    group: int
    """The slices whose share of the bias's gradient is summed in registers."""
    most_line_bytes: int
    """Of one query."""
    needs_hopper: bool = True
    compensates: bool = True

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.name, self.forward, self.backward, self.saved, self.declines)

    def declines(self, q: Tensor, *_: Any) -> str | None:
        if q.shape[-1] > (most := self.most_line_bytes // q.itemsize):
            return f"a head has {q.shape[-1]} channels, and at most {most} fit in registers"
        if self.needs_hopper and triton_api.target_arch() != 90:
            return "its tiles are sized for sm_90"
        return None

    def saved(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, *_: Any) -> list[Tensor]:
        """The logsumexp, the mask's extents and the output's residual. Those that are not needed are empty."""
        has_residual = self.compensates and q.itemsize < 4
        return [
            q.new_empty((*q.shape[:3], self._sizes(q, k)[4]), dtype=torch.float32),
            _new_extents(q, mask),
            q.new_empty(q.shape if has_residual else 0),
        ]

    def forward(
        self, saves: bool, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, scale: float | None
    ) -> list[Tensor]:
        q, k, v = map(within_reach, (q, k, v))
        sizes, out = self._sizes(q, k), q.new_empty(q.shape)
        kept = self.saved(q, k, v, bias, mask) if saves else []
        logsum, extents, residual = map(_or_none, kept) if saves else (None, _or_none(_new_extents(q, mask)), None)
        if mask is not None:
            mask = mask.contiguous()
            measure_masks[(q.shape[0] * q.shape[1],)](mask, extents, k.shape[3])
        triangle_attend[(q.shape[:3].numel() * sizes[4] // self.forward_tile.held,)](
            q, k, v, _padded(bias, *sizes[4:]), mask, extents, out, residual, logsum,
            q.stride(), k.stride(), v.stride(), sizes, scale_of(q, scale), q.shape[4], **self.forward_tile.settings,
        )  # fmt: skip
        return [out, *kept]

    def backward(
        self, grads: Sequence[Tensor], kept: Sequence[Tensor],
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, scale: float | None,
    ) -> list[Tensor]:  # fmt: skip
        q, k, v, grad = map(within_reach, (q, k, v, *grads))
        out, logsum, extents, residual = kept
        batch, slices, heads, queries, depth = q.shape
        sizes = self._sizes(q, k)
        keys, padded_queries, padded_keys = sizes[3:]
        tiles = batch * heads * padded_queries // self.query_tile.held
        parts = max(1, min(_PROGRAMS // tiles, cdiv(slices, self.group)))
        dq, dk, dv, delta = (each.new_empty(each.shape) for each in (q, k, v, logsum))
        dbias = logsum.new_zeros(batch, 1, heads, parts, padded_queries, padded_keys)
        masks = None if mask is None else mask.contiguous(), _or_none(extents)
        layout = q.stride(), k.stride(), v.stride(), grad.stride(), sizes, scale_of(q, scale)
        held = self.query_tile.held
        triangle_deltas[(tiles * slices,)](grad, out, _or_none(residual), delta, grad.stride(), sizes, depth, held)
        triangle_query_gradients[(tiles * parts,)](
            q, k, v, _padded(bias, padded_queries, padded_keys), *masks, grad, logsum, delta, dq, dbias,
            *layout, parts, depth, GROUP=self.group, **self.query_tile.settings,
        )  # fmt: skip
        triangle_key_gradients[(q.shape[:3].numel() * padded_keys // self.key_tile.held,)](
            q, k, v, _padded(bias.mT, padded_keys, padded_queries), *masks, grad, logsum, delta, dk, dv,
            *layout, depth, **self.key_tile.settings,
        )  # fmt: skip
        return [dq, dk, dv, dbias[..., :queries, :keys].sum(3).to(bias.dtype)]

    def _sizes(self, q: Tensor, k: Tensor) -> tuple[int, ...]:
        side = max(max(each.held, each.block) for each in (self.forward_tile, self.query_tile, self.key_tile))
        return *q.shape[1:4], k.shape[3], *((each.shape[3] + side - 1) // side * side for each in (q, k))


def _new_extents(q: Tensor, mask: Tensor | None) -> Tensor:
    return q.new_empty(0 if mask is None else (*q.shape[:2], 2), dtype=torch.int32)


def _or_none(tensor: Tensor) -> Tensor | None:
    return tensor if tensor.numel() else None


def _padded(bias: Tensor, height: int, width: int) -> Tensor:
    """The bias is N times smaller than the scores, so a copy is a cheap way to aligned loads without a mask."""
    if bias.shape[-2:] != (height, width):
        bias = F.pad(bias, (0, width - bias.shape[-1], 0, height - bias.shape[-2]))
    return bias.contiguous()


# With heads this narrow, the cache's bandwidth and the exponentials set the pace, not the tensor cores.
TILINGS = [
    Tiling("group-4", Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(64, 64, 4, 3), 4, 64),
    Tiling("group-2", Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), 2, 64),
    Tiling("portable", Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(64, 32, 4, 2), 2, 64, needs_hopper=False),
    Tiling("wide", Tile(64, 32, 4, 2), Tile(64, 16, 4, 2), Tile(64, 16, 4, 2), 1, 256, needs_hopper=False),
]
"""The first that takes a call is shipped."""

"""Tilings, and the launches of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burnish.codegen import triton_api
from burnish.ops.attention.reference import scale_of
from burnish.ops.declaration import Kernel
from burnish.ops.entmax_attention.backward import entmax_key_gradients, entmax_query_gradients
from burnish.ops.entmax_attention.forward import entmax_attend
from burnish.ops.entmax_attention.thresholds import entmax_thresholds
from burnish.ops.tile_math import within_reach

_SURVEY_REGISTERS = 128  # a thread, so that an SM holds 16 warps


@dataclass(frozen=True)
class Tiling:
    name: str
    side: int
    """Of the squares that are skipped or not."""
    rows: int
    """The queries that share each load of the keys while tau is sought, when the cache's bandwidth sets the pace."""
    stages: int
    histogram: bool = False
    needs_hopper: bool = True

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.name, self.forward, self.backward, self.saved, self.declines)

    def declines(self, q: Tensor, *_: Any) -> str | None:
        if q.shape[3] > 128:
            return f"a head has {q.shape[3]} channels, and at most 128 fit in registers"
        if self.needs_hopper and (triton_api.target_arch() != 90 or q.itemsize > 2):
            return "its tiles are sized for half precision on sm_90"
        return None

    def saved(self, q: Tensor, k: Tensor, *_: Any) -> list[Tensor]:
        """The tops, taus, marks and centres."""
        return [*self._thresholds(q, k), q.new_empty(q.shape, dtype=torch.float32)]

    def _thresholds(self, q: Tensor, k: Tensor) -> list[Tensor]:
        tiles = (q.shape[2] + self.rows - 1) // self.rows * (self.rows // self.side)
        top, tau = (q.new_empty(*q.shape[:2], tiles, self.side, dtype=torch.float32) for _ in range(2))
        return [top, tau, q.new_zeros(*q.shape[:2], tiles, (k.shape[2] + self.side - 1) // self.side, dtype=torch.int8)]

    def forward(
        self, saves: bool, q: Tensor, k: Tensor, v: Tensor,
        alpha: float, is_causal: bool, lengths: Tensor | None, scale: float | None,
    ) -> list[Tensor]:  # fmt: skip
        q, k, v = map(within_reach, (q, k, v))
        lengths = None if lengths is None else lengths.contiguous()
        kept = self.saved(q, k) if saves else self._thresholds(q, k)
        top, tau, marks = kept[:3]
        out, lists, gain = q.new_empty(q.shape), _new_lists(marks), scale_of(q, scale) * (alpha - 1)
        jobs, settings = marks.shape[:3].numel(), self._settings(q, alpha, is_causal)
        entmax_thresholds[(jobs * self.side // self.rows,)](
            q, k, lengths, top, tau, marks, lists, q.stride(), k.stride(), _sizes(q, k), gain, _tolerance(q, alpha),
            ROWS=self.rows, HISTOGRAM=self.histogram, num_warps=max(4, self.rows // 16), num_stages=3,
            maxnreg=_SURVEY_REGISTERS if self.needs_hopper else None, **settings,
        )  # fmt: skip
        entmax_attend[(jobs,)](
            q, k, v, lengths, top, tau, marks, lists, out, kept[3] if saves else None,
            q.stride(), k.stride(), v.stride(), _sizes(q, k), marks.shape[2], gain, num_stages=self.stages, **settings,
        )  # fmt: skip
        return [out, *kept] if saves else [out]

    def backward(
        self, grads: Sequence[Tensor], kept: Sequence[Tensor], q: Tensor, k: Tensor, v: Tensor,
        alpha: float, is_causal: bool, lengths: Tensor | None, scale: float | None,
    ) -> list[Tensor]:  # fmt: skip
        q, k, v, grad = map(within_reach, (q, k, v, *grads))
        top, tau, marks, centre = kept
        dq, dk, dv, delta = (each.new_empty(each.shape) for each in (q, k, v, top))
        lengths, scale = None if lengths is None else lengths.contiguous(), scale_of(q, scale)
        given = q, k, v, lengths, top, tau, marks, _new_lists(marks), grad, delta
        layout = q.stride(), k.stride(), v.stride(), grad.stride(), _sizes(q, k), marks.shape[2], scale * (alpha - 1)
        settings = self._settings(q, alpha, is_causal) | {"num_stages": self.stages}
        entmax_query_gradients[(marks.shape[:3].numel(),)](*given, centre, dq, *layout, scale, **settings)
        settings["STEP"] = self.side // 2 if q.shape[3] > 64 else self.side  # wide sums leave few registers
        entmax_key_gradients[(k.shape[:2].numel() * marks.shape[3],)](*given, dk, dv, *layout, scale, **settings)
        return [dq, dk, dv]

    def _settings(self, q: Tensor, alpha: float, is_causal: bool) -> dict[str, Any]:
        return {"POWER": 1 / (alpha - 1), "CAUSAL": is_causal, "SIDE": self.side, "DEPTH": q.shape[3]}


def _sizes(q: Tensor, k: Tensor) -> tuple[int, ...]:
    return q.shape[1], q.shape[1] // k.shape[1], q.shape[2], k.shape[2]


def _new_lists(marks: Tensor) -> Tensor:
    """Room to list the marks by rows or by columns, with a place after each list for reading ahead."""
    batch, heads, tiles, blocks = marks.shape
    return marks.new_empty(batch * heads * (tiles + 1) * (blocks + 1), dtype=torch.int32)


def _tolerance(q: Tensor, alpha: float) -> float:
    """Of the weight that a last step of tau removes. What it leaves to remove is about an eighth of the square.

    Above 1.5 the steps converge more slowly, and a gradient jumps when a key leaves. Then they go on to the end.
    """
    return torch.finfo(q.dtype).eps ** 0.5 if alpha <= 1.5 else 1e-5


# On drawn scores the peaks leave so little to do that a pass for the histogram seldom saves one.
TILINGS = [
    Tiling("peaks-short", 64, 64, 3),
    Tiling("peaks", 64, 128, 2),
    Tiling("histogram", 64, 128, 2, histogram=True),
    Tiling("portable", 32, 32, 2, needs_hopper=False),
]
"""The first that takes a call is shipped."""

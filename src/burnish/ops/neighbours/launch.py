"""A search is a sieve, which bounds each query's distance to groups of points, and then `select_nearest`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.ops.cuda_source import CudaSource
from burnish.ops.declaration import Kernel
from burnish.ops.neighbours.products import bound_by_products, prepare_operand
from burnish.ops.neighbours.reference import wide_type

MOST_NEIGHBOURS, MOST_POINTS, MOST_DEPTH = 1024, 2**30, 2**16
BOUNDS_BYTES = 256 << 20  # more queries than fit take turns
_COLUMNS = 128  # the groups of a tile
_FEW_POINTS = 64  # measuring them all costs no more than reading a tile's bounds

_SOURCE = CudaSource.read("burnish.ops.neighbours", "pool.cuh", "search.cu")

Bounder = Callable[[Tensor, int, int], None]
"""Fills the bounds of a run of tiles, given the first and their number."""


def outputs(queries: Tensor, points: Tensor, k: int, *_: Any) -> list[Tensor]:
    return [queries.new_empty(*queries.shape[:-1], k, dtype=dtype) for dtype in (queries.dtype, torch.int64)]


@dataclass(frozen=True)
class Search:
    """One call. Its tensors are contiguous, with one batch dimension."""

    queries: Tensor
    points: Tensor
    lengths: Tensor | None
    k: int
    rows: int
    """The queries of a tile."""

    @property
    def sample_tiles(self) -> int:
        return cdiv(self.queries.shape[1], self.rows)

    @property
    def groups(self) -> int:
        """Evens two costs: 12 bytes from memory for each group's bound, and k whole groups from the cache."""
        _, count, depth = self.points.shape
        if count <= max(_FEW_POINTS, 2 * self.k):
            return 1
        even = math.isqrt(count * self.k * max(128, depth * self.points.itemsize) // 16)
        return _COLUMNS * max(cdiv(self.k, _COLUMNS), min(even, count // 2) // _COLUMNS)

    @property
    def members(self) -> int:
        return cdiv(self.points.shape[1], self.groups)

    @property
    def constants(self) -> dict[str, Any]:
        """A lane loads 16 bytes at a time where rows allow it, and about four times for a point."""
        depth, dtype = self.points.shape[2], self.points.dtype
        vector = math.gcd(depth, 16 // dtype.itemsize)
        lanes, pool = min(32, next_power_of_2(cdiv(depth // vector, 4))), max(128, 2 * next_power_of_2(self.k))
        sizes = {"DEPTH": depth, "VECTOR": vector, "LANES": lanes, "POOL": 1 if self.k == 1 else pool}
        return {"Real": dtype, "Wide": wide_type(self.points), **sizes}

    def run(self, sieve: Callable[["Search"], Bounder], distances: Tensor, indices: Tensor) -> None:
        (batch, queries, _), groups, wide = self.queries.shape, self.groups, wide_type(self.points)
        total, constants = batch * self.sample_tiles, self.constants
        turns = cdiv(total, max(1, BOUNDS_BYTES // (self.rows * groups * wide.itemsize)))
        step, warps = cdiv(total, turns), 1 if constants["POOL"] > 512 else 4
        bounds, bound = None, None
        if groups > 1:
            bounds, bound = self.points.new_empty(step * self.rows, groups, dtype=wide), sieve(self)
        for first in range(0, total, step):
            tiles = min(step, total - first)
            if bound and bounds is not None:
                bound(bounds, first, tiles)
            _SOURCE.launch(
                "select_nearest", tiles * self.rows // warps, 32 * warps, self.queries, self.points, self.lengths,
                bounds, distances, indices, first, self.sample_tiles, self.rows, queries, self.points.shape[1], groups,
                self.k, **constants,
            )  # fmt: skip


def by_differences(search: Search) -> Bounder:
    def transposed(x: Tensor, size: int) -> Tensor:
        """Whatever the padding holds reaches no bound that is read."""
        result = x.new_empty(len(x), x.shape[2], size, dtype=wide_type(x))
        result[..., : x.shape[1]] = x.mT
        return result

    queries = transposed(search.queries, search.sample_tiles * search.rows)
    points = transposed(search.points, search.members * search.groups)
    return lambda bounds, first, tiles: _SOURCE.launch(
        "bound_by_differences", tiles * search.groups // _COLUMNS, 256, queries, points, search.lengths, bounds, first,
        tiles, search.sample_tiles, search.groups, search.members, search.points.shape[1], **search.constants,
    )  # fmt: skip


def by_products(search: Search) -> Bounder:
    batch, _, depth = search.points.shape
    parts, dtype = (2, torch.bfloat16) if search.points.dtype is torch.float32 else (1, search.points.dtype)
    step = 64 if depth > 32 else 32
    width, centre = cdiv(depth, step) * step, _centre(search.points, search.lengths) if parts == 2 else None

    def prepared(x: Tensor, rows: int, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        operand, norms = (
            x.new_empty(batch, rows, parts, width, dtype=dtype),
            x.new_empty(batch, rows, dtype=torch.float),
        )
        prepare_operand[(batch * rows // 32,)](
            x, centre, lengths, operand, norms, x.shape[1], rows, depth, width, parts, 32, step
        )
        return operand, norms

    queries = prepared(search.queries, search.sample_tiles * search.rows, None)
    points = prepared(search.points, search.members * search.groups, search.lengths)
    return lambda bounds, first, tiles: bound_by_products[(tiles * search.groups // _COLUMNS,)](
        *queries, *points, bounds, first, tiles, search.sample_tiles, search.groups, search.members,
        width, parts, search.rows, _COLUMNS, step, num_warps=search.rows // 16, num_stages=3,
    )  # fmt: skip


def _centre(points: Tensor, lengths: Tensor | None) -> Tensor:
    """[batch, depth]: the median of about 32 points, which an outlier cannot move. It decides only the speed."""
    if lengths is None:
        some = points[:, :: cdiv(points.shape[1], 32)]
    else:
        some = points.take_along_dim((torch.arange(32, device=points.device) * lengths[:, None] // 32)[..., None], 1)
    return some.sort(1).values[:, some.shape[1] // 2].contiguous()


def _forward(
    sieve: Callable[[Search], Bounder], rows: int,
    saves: bool, queries: Tensor, points: Tensor, k: int, lengths: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    results = outputs(queries, points, k)
    if lengths is not None:
        lengths = lengths.clamp(0, points.shape[-2]).int().flatten().contiguous()
    Search(_aligned(queries), _aligned(points), lengths, k, rows).run(sieve, *results)
    return results


def _aligned(x: Tensor) -> Tensor:
    x = x.reshape(-1, *x.shape[-2:]).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def _declines(multiplies: bool, queries: Tensor, points: Tensor, k: int, *_: Any) -> str | None:
    limits = {"k": (k, MOST_NEIGHBOURS), "the number of points": (points.shape[-2], MOST_POINTS)}
    for name, (size, most) in (limits | {"the number of coordinates": (points.shape[-1], MOST_DEPTH)}).items():
        if size > most:
            return f"{name} is {size}, and the kernels take {most}"
    return "its products are too coarse for float64" if multiplies and points.dtype is torch.float64 else None


DIFFERENCES = Kernel("differences", partial(_forward, by_differences, 64), declines=partial(_declines, False))
PRODUCTS = [
    Kernel(f"products-{rows}", partial(_forward, by_products, rows), declines=partial(_declines, True))
    for rows in (64, 128)
]


def choose(queries: Tensor, points: Tensor, *_: Any) -> Kernel:
    """In few dimensions, neighbours are too close beside the cloud's size for the products' slack."""
    return DIFFERENCES if points.shape[-1] <= 16 or points.dtype is torch.float64 else PRODUCTS[0]

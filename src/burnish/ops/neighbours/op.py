"""The declaration, and the function that users call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dtype, require_floats, require_shape
from burnish.ops.declaration import FLOATS, Op, Peer, moved_bytes
from burnish.ops.neighbours import launch, reference
from burnish.ops.neighbours.cases import CASES
from burnish.ops.registration import register


def knn(queries: Tensor, points: Tensor, k: int, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The Euclidean distances and the indices of each query's `k` nearest points.

    queries: [..., queries, depth]
    points: [..., points, depth], with the same batch dimensions
    lengths: integers [...]; only so many of a sample's points count

    Both results are [..., queries, k], in the inputs' dtype and int64, nearest first. They are those of comparing all
    distances, each computed from the coordinates' differences in at least float32. Ties go to the lower index, and NaN
    comes last. Where a length is below `k`, the rest is a distance of inf and an index of -1.

    >>> points = torch.tensor([[0.0, 0.0], [3.0, 4.0], [0.0, 1.0]]) + 1e6
    >>> burnish.ops.knn(points[:1], points, 3)
    (tensor([[0., 1., 5.]]), tensor([[0, 2, 1]]))
    """
    distances, indices = _OP(queries, points, k, lengths)
    return distances, indices


def _check(queries: Tensor, points: Tensor, k: int, lengths: Tensor | None) -> None:
    require_floats(queries=queries)
    require_dtype([queries.dtype], points=points)
    require_dtype([torch.int32, torch.int64], lengths=lengths)
    for name, each in {"queries": queries, "points": points}.items():
        if each.dim() < 2:
            raise BurnishError(f"{name} has shape {list(each.shape)}, and must have [..., {name}, depth].")
    *batch, _, depth = queries.shape
    require_shape("[..., points, depth]", [*batch, points.shape[-2], depth], points=points)
    require_shape("the batch dimensions", batch, lengths=lengths)
    if not 1 <= k <= points.shape[-2]:
        raise BurnishError(f"k is {k}, and must be from 1 to the number of points, {points.shape[-2]}.")


def _cost(args: Sequence[Any], results: Sequence[Tensor], backward: bool) -> Cost:
    queries, points, *_ = args
    return Cost(moved_bytes(args, results, backward), 2 * queries.numel() * points.shape[-2], queries.dtype)


def _by_cdist(queries: Tensor, points: Tensor, k: int, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """What users write. It takes the product form, which cancels."""
    every = torch.cdist(queries, points)
    if lengths is not None:
        every.masked_fill_(torch.arange(points.shape[-2], device=points.device) >= lengths[..., None, None], math.inf)
    distances, indices = every.topk(k, largest=False)
    return distances, indices


_OP = register(
    Op(
        reference.knn,
        check=_check,
        outputs=launch.outputs,
        kernels=[*launch.PRODUCTS, launch.DIFFERENCES],
        choose=launch.choose,
        cases=CASES,
        cost=_cost,
        peers=[Peer("torch", lambda: _by_cdist, "cdist and topk")],
        dtypes=[*FLOATS, torch.float64],
        compilable=False,
        canonical=reference.without_ties,
        ragged="lengths",
        limits="`k` of 1024; 2^30 points of 65536 coordinates",
        cards=["H100", "H200"],
    )
)

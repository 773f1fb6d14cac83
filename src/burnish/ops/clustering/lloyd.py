"""Lloyd's iteration, with scikit-learn's rule for stopping."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.core.dynamo_api import never_compiled
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dtype, require_shape
from burnish.ops.clustering.op import cluster_means, require_points
from burnish.ops.neighbours.op import knn
from burnish.ops.neighbours.reference import wide_type


class Clustering(NamedTuple):
    centres: Tensor
    """[..., clusters, depth]"""
    labels: Tensor
    """int64 [..., points]: each point's nearest centre, or -1 past a sample's length."""
    inertia: Tensor
    """[...]: the sum of the squared distances to those centres, in at least float32."""
    iterations: Tensor
    """int64 [...]: how often a sample's centres were moved."""


@never_compiled
@torch.no_grad()
def kmeans(
    points: Tensor,
    clusters: int | Tensor,
    *,
    lengths: Tensor | None = None,
    max_iterations: int = 300,
    tolerance: float = 1e-4,
    generator: torch.Generator | None = None,
) -> Clustering:
    """Clusters each sample of `points` [..., points, depth], with no matrix of distances.

    clusters: their number, to be seeded by k-means++, or the first centres [..., clusters, depth]
    lengths: integers [...]; only so many of a sample's points count
    tolerance: a sample is done when its centres' squared moves sum to at most this share of its mean variance

    A centre without points stays where it is.

    >>> points = torch.tensor([[0.0], [1.0], [10.0], [13.0]])
    >>> centres, labels, inertia, _ = burnish.ops.kmeans(points, points[:2])
    >>> centres.tolist(), labels.tolist(), inertia.item()
    ([[0.5], [11.5]], [0, 0, 1, 1], 5.0)
    """
    try:
        counts = _counted(points, clusters, lengths, max_iterations, tolerance)
    except BurnishError as error:
        raise BurnishError(f"kmeans: {error}") from None
    centres = clusters.clone() if isinstance(clusters, Tensor) else _seeded(points, counts, clusters, generator)

    def nearest(centres: Tensor) -> Tensor:
        return knn(points, centres, 1)[1][..., 0].masked_fill(~counts, -1)

    mean, sizes = cluster_means(points, counts.long() - 1, 1)
    enough = tolerance * _squared_distances(points, mean, counts).sum(-1) / (sizes[..., 0] * points.shape[-1])
    labels, iterations = nearest(centres), torch.zeros_like(enough, dtype=torch.int64)
    is_moving = torch.ones_like(enough, dtype=torch.bool)
    for _ in range(max_iterations):
        means, sizes = cluster_means(points, labels, centres.shape[-2])
        moved = torch.where(((sizes > 0) & is_moving[..., None])[..., None], means, centres)
        iterations += is_moving
        is_moving = (moved.to(enough.dtype) - centres).square().sum((-2, -1)) > enough
        centres, labels = moved, nearest(moved)
        if not is_moving.any():
            break
    chosen = centres.take_along_dim(labels.clamp(min=0)[..., None], -2)
    return Clustering(centres, labels, _squared_distances(points, chosen, counts).sum(-1), iterations)


def _counted(
    points: Tensor, clusters: int | Tensor, lengths: Tensor | None, max_iterations: int, tolerance: float
) -> Tensor:
    """[..., points]: whether each counts. It checks all arguments."""
    require_points(points)
    *batch, count, depth = points.shape
    for name, each in {"clusters": clusters, "lengths": lengths}.items():
        if isinstance(each, Tensor) and each.device != points.device:
            raise BurnishError(f"{name} is on {each.device} and points on {points.device}. Move one of them.")
    require_dtype([torch.int32, torch.int64], lengths=lengths)
    require_shape("the batch dimensions", batch, lengths=lengths)
    if isinstance(clusters, Tensor):
        require_dtype([points.dtype], clusters=clusters)
        number = clusters.shape[-2] if clusters.dim() > 1 else 1
        require_shape("[..., clusters, depth]", [*batch, number, depth], clusters=clusters)
        if not clusters.isfinite().all():
            raise BurnishError("the first centres hold NaN or infinity.")
        clusters = number
    fewest = count if lengths is None or not lengths.numel() else min(count, int(lengths.min()))
    if not 1 <= clusters <= fewest:
        raise BurnishError(f"{clusters} clusters are asked for, and must be from 1 to a sample's {fewest} points.")
    if max_iterations < 0 or not tolerance >= 0:
        raise BurnishError(f"max_iterations is {max_iterations} and tolerance {tolerance}. Both must be at least 0.")
    ends = count if lengths is None else lengths[..., None]
    counts = (torch.arange(count, device=points.device) < ends).expand(*batch, count)
    if (is_bad := counts & ~points.isfinite().all(-1)).any():
        raise BurnishError(f"points{is_bad.nonzero()[0].tolist()} holds NaN or infinity.")
    return counts


def _seeded(points: Tensor, counts: Tensor, clusters: int, generator: torch.Generator | None) -> Tensor:
    """k-means++: each centre is a point, drawn with the odds of its squared distance from the centres so far."""
    centres, least = [], torch.full(counts.shape, math.inf, dtype=wide_type(points), device=points.device)
    for turn in range(clusters):
        # Of clocks that ring at these rates, take the first. Unlike `multinomial`, this has no limit of 2^24.
        waits = torch.empty_like(least).exponential_(generator=generator)
        first = ((least.square() if turn else 1) / waits).masked_fill(~counts, -1).argmax(-1)
        centres.append(points.take_along_dim(first[..., None, None], -2))
        least = least.minimum(knn(points, centres[-1], 1)[0][..., 0])
    return torch.cat(centres, -2)


def _squared_distances(points: Tensor, others: Tensor, counts: Tensor) -> Tensor:
    return (points.to(wide_type(points)) - others).square_().sum(-1).masked_fill(~counts, 0)

"""The declaration of `cluster_means`, and the function that users call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dtype, require_floats, require_shape
from burnish.ops.clustering import reference, sorted_runs
from burnish.ops.declaration import FLOATS, Case, Op, Peer, Sampler, memory_bound
from burnish.ops.dispatch import first_willing
from burnish.ops.registration import register


def cluster_means(points: Tensor, labels: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    """The mean [..., clusters, depth] and the int64 number [..., clusters] of the points with each label.

    points: [..., points, depth]
    labels: integers [..., points]; a point counts only if its label is from 0 to `clusters` - 1

    The mean of no points is 0. Sums are in at least float32, and in an order that the labels alone decide.

    >>> burnish.ops.cluster_means(torch.tensor([[1.0], [5.0], [2.0], [9.0]]), torch.tensor([0, 2, 0, -1]), 3)
    (tensor([[1.5000],
            [0.0000],
            [5.0000]]), tensor([2, 0, 1]))
    """
    means, counts = _OP(points, labels, clusters)
    return means, counts


def require_points(points: Tensor) -> None:
    require_floats(points=points)
    if points.dim() < 2:
        raise BurnishError(f"points has shape {list(points.shape)}, and must have [..., points, depth].")


def _check(points: Tensor, labels: Tensor, clusters: int) -> None:
    require_points(points)
    require_dtype([torch.int32, torch.int64], labels=labels)
    require_shape("[..., points]", points.shape[:-1], labels=labels)
    if clusters < 1:
        raise BurnishError(f"clusters is {clusters}, and must be at least 1.")


def _labelled(
    *shape: int, clusters: int, used: range | None = None, dtype: torch.dtype = torch.float32
) -> Callable[[Sampler], dict[str, Any]]:
    labels = used or range(clusters)
    return lambda sample: {
        "points": sample.normal(*shape, dtype=dtype),
        "labels": sample.integers(labels.start, labels.stop, *shape[:-1]),
        "clusters": clusters,
    }


def _by_atomics(points: Tensor, labels: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    return reference.by_index_add(points, labels, clusters, torch.promote_types(points.dtype, torch.float32))


_OP = register(
    Op(
        reference.cluster_means,
        check=_check,
        outputs=sorted_runs.outputs,
        kernels=[sorted_runs.SORTED_RUNS],
        choose=first_willing([sorted_runs.SORTED_RUNS]),
        cases={
            "stray_labels": Case(_labelled(2, 700, 3, clusters=2, used=range(-1, 3))),
            "empty_clusters": Case(_labelled(1100, 2, clusters=4, used=range(1, 2), dtype=torch.float64)),
            "wide": Case(_labelled(40, 130, clusters=2, dtype=torch.float16)),
            "one_coordinate": Case(_labelled(9, 1, clusters=1, dtype=torch.bfloat16)),
            "no_points": Case(_labelled(2, 0, 3, clusters=2)),
            "codebooks": Case(_labelled(4, 262144, 128, clusters=1024), "model", batched=("points", "labels")),
            "colours": Case(_labelled(1 << 23, 3, clusters=16), "model"),
        },
        cost=memory_bound,
        peers=[Peer("torch", lambda: _by_atomics, "index_add_")],
        dtypes=[*FLOATS, torch.float64],
        ragged="labels",
        cards=["H100", "H200"],
    )
)

"""Deduplication, the hash table, TSDF fusion and k-means, each beside plain PyTorch. It prints a JSON row for each.

Times are medians in milliseconds, with the host's share. `speedup` is the `torch` time over the `burnish` time.
"""

import argparse
import json
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish import ops
from burnish.core.device import Card, resolve_device
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer

Row = dict[str, Any]


def raced(device: torch.device, **calls: Callable[[], object]) -> Row:
    ms = {name: statistics.median(each) for name, each in Timer(device).race(calls, 0.5).items()}
    speedup = {"speedup": ms["torch"] / ms["burnish"]} if "torch" in ms else {}
    return {f"{name}_ms": each for name, each in ms.items()} | speedup


def deduplication(count: int, device: torch.device) -> Iterator[Row]:
    drawn = {
        f"int64, from {values} values": torch.randint(2**62, (values,), device=device)[
            torch.randint(values, (count,), device=device)
        ]
        for values in (16, max(1, count // 16), count)
    }
    drawn["rows of three int32"] = torch.randint(128, (max(1, count // 4), 3), dtype=torch.int32, device=device)
    for name, keys in drawn.items():
        theirs = partial(torch.unique, keys, dim=0 if keys.dim() == 2 else None)
        found, inverse = ops.unique(keys, return_inverse=True)
        is_right = len(found) == len(theirs()) and torch.equal(found[inverse], keys)
        for inverts in (False, True):
            ours = partial(ops.unique, keys, return_inverse=inverts)
            times = raced(device, burnish=ours, torch=partial(theirs, return_inverse=inverts))
            yield {"keys": name, "count": len(keys), "inverse": inverts, "right": is_right} | times


def table(count: int, device: torch.device) -> Iterator[Row]:
    keys, absent = (torch.randperm(2 * count, device=device) << 20).chunk(2)

    def filled(some: Tensor) -> ops.HashTable:
        new = ops.HashTable(count, device=device)
        new.insert(some)
        return new

    for share in (0.5, 0.95, 1):
        held = filled(some := keys[: math.ceil(share * count)])
        dropped = int((held.find(some) != torch.arange(len(some), device=device)).sum())
        calls = {"fill": partial(filled, some), "hit": partial(held.find, some), "miss": partial(held.find, absent)}
        yield {"capacity": count, "keys": len(some), "dropped": dropped} | raced(device, **calls)


def fusion(count: int, device: torch.device) -> Iterator[Row]:
    """A wavy wall about 2 m away, seen again and again. A voxel is two pixels wide."""
    height = max(8, math.isqrt(count) // 4)
    u, v = torch.meshgrid(torch.arange(height * 4 // 3), torch.arange(height), indexing="xy")
    depth = (2 + 0.2 * (9 * u / height).sin() * (7 * v / height).cos()).to(device)
    camera = torch.tensor([[height, 0, height * 2 / 3], [0, height, height / 2], [0, 0, 1]])
    volume = ops.TsdfVolume(4 / height, 64 + depth.numel() // 16, device=device)
    times = raced(device, burnish=partial(volume.integrate, depth, camera, torch.eye(4)))
    yield {"image": list(depth.shape), "blocks": len(volume.blocks)} | times


def clustering(count: int, device: torch.device) -> Iterator[Row]:
    """Ten iterations, or as many as it takes to settle."""
    points = torch.randn(max(16, count // 16), 128, device=device)
    first = points[: math.isqrt(len(points))]
    ours = partial(ops.kmeans, points, first, max_iterations=10, tolerance=0)
    iterations = int(ours().iterations)

    def theirs() -> Tensor:
        centres = first
        for _ in range(iterations):
            labels = torch.cdist(points, centres).argmin(1)
            sizes = labels.bincount(minlength=len(first))[:, None]
            centres = torch.where(sizes > 0, torch.zeros_like(first).index_add_(0, labels, points) / sizes, centres)
        return torch.cdist(points, centres).amin(1).square().sum()

    sizes = {"points": list(points.shape), "clusters": len(first), "iterations": iterations}
    yield sizes | {"inertia_ratio": float(ours().inertia / theirs())} | raced(device, burnish=ours, torch=theirs)


if __name__ == "__main__":
    parts = {"unique": deduplication, "table": table, "tsdf": fusion, "kmeans": clustering}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--count", type=int, default=1 << 24, help="of keys; the other sizes follow from it")
    options = parser.parse_args()
    device = resolve_device(options.device)
    with Lease(device).hold():
        for name in [options.only] if options.only else parts:
            for row in parts[name](options.count, device):
                print(json.dumps({"what": name, "card": Card.of(device).name} | row), flush=True)

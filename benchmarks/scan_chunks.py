"""Times every chunk size of `selective_scan` at each length, on a GPU. It prints a JSON row a length and direction.

The op's own benchmark checks against a reference that loops in Python, which takes minutes at these lengths. Here each
size is only compared with the shipped one.
"""

import json
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from burnish.core.device import Card, resolve_device
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer
from burnish.ops.ahead import compile_ahead
from burnish.ops.declaration import Sampler
from burnish.ops.dispatch import AUTO, select
from burnish.ops.registration import OPS
from burnish.ops.selective_scan.cases import layer
from burnish.ops.trial import drawn_gradients, evaluate

BATCHES = {16: 256, 32: 128, 64: 64, 128: 32, 512: 16, 2048: 4, 8192: 1, 16384: 1}  # by length
CHANNELS = 1536  # Mamba-130M's


def rows(device: torch.device) -> Iterator[dict[str, Any]]:
    registered = OPS["selective_scan"]
    op, lease = registered.op, Lease(device)
    compile_ahead(op, ["length_128"], every_kernel=True)
    for length, batch in BATCHES.items():
        args = op.bound(layer(batch, CHANNELS, length)(Sampler.seeded(0, device)))
        shipped = select(op, AUTO, args).name
        for grads in ((), drawn_gradients(op, args)):
            calls = {
                each.name: partial(evaluate, op, partial(registered, kernel=each.name), args, grads)
                for each in op.kernels
            }
            with lease.hold(brief=True):
                results = {name: [each.float() for each in call()] for name, call in calls.items()}
                pairs = (pair for found in results.values() for pair in zip(found, results[shipped], strict=True))
                difference = max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)
                times = Timer(device).race(calls, 0.15, with_host=False)
            about = {"length": length, "batch": batch, "training": bool(grads), "card": Card.of(device).name}
            ms = {name: statistics.median(each) for name, each in times.items()}
            yield about | {"shipped": shipped, "ms": ms, "difference": difference}


if __name__ == "__main__":
    for row in rows(resolve_device("cuda")):
        print(json.dumps(row), flush=True)

"""What `burnish ops --bench` does not measure of Sinkhorn and soft-DTW. It prints a JSON row a figure.

converged  Sinkhorn beside POT's log-domain solver, each run until its marginal error is below the same threshold
long       soft-DTW's time and memory, forward and backward, at 16 times `--steps`
sharp      soft-DTW's distance from a float64 run, in float32, as gamma falls
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import burnish
from burnish.core.device import Card, resolve_device
from burnish.judge.float64 import widen
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer
from burnish.ops.declaration import Sampler
from burnish.ops.registration import OPS
from burnish.ops.sinkhorn.cases import matrix
from burnish.ops.sinkhorn.peers import import_pot
from burnish.ops.soft_dtw.cases import pairs
from burnish.ops.trial import drawn_gradients, evaluate

Rows = Iterator[dict[str, Any]]


def converged(device: torch.device, options: argparse.Namespace) -> Rows:
    """The threshold is a thousandth of the weights' norm. At the smallest reg, both may run out of iterations."""
    ot = import_pot()
    for reg in (1e-2, 1e-3, 1e-4):
        drawn = matrix(1, options.size, options.size, reg, 1)(Sampler.seeded(0, device))
        M, a, b = (drawn[name][0] for name in "Mab")
        args = a, b, M, reg, "sinkhorn_log", 300, 1e-3 * float(b.norm())
        calls = {"burnish": partial(burnish.ops.sinkhorn, *args), "pot": partial(ot.sinkhorn, *args, warn=False)}
        times = Timer(device).race(calls, 0.2, least_rounds=3)
        row: dict[str, Any] = {"size": options.size, "reg": reg}
        for name, call in calls.items():
            plan, log = call(log=True)
            errors = torch.cat([plan.double().sum(1) - a, plan.double().sum(0) - b])
            figures = {"iterations": int(log["niter"]) + 1, "marginal_error": float(errors.norm())}
            row[name] = {"ms": statistics.median(times[name])} | figures
        yield row | {"speedup": row["pot"]["ms"] / row["burnish"]["ms"]}


def long(device: torch.device, options: argparse.Namespace) -> Rows:
    op, steps = OPS["soft_dtw"].op, 16 * options.steps
    for batch in (1, 32):
        args = op.bound(pairs(batch, steps, steps, 64)(Sampler.seeded(0, device)))
        call = partial(evaluate, op, OPS["soft_dtw"], args, drawn_gradients(op, args))
        ms = statistics.median(Timer(device).race({"op": call}, 0.2, least_rounds=3)["op"])
        row = {"batch": batch, "steps": steps, "ms": ms, "finite": all(each.isfinite().all() for each in call())}
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            call()
            row["peak_bytes"] = torch.cuda.max_memory_allocated(device) - before
        yield row


def sharp(device: torch.device, options: argparse.Namespace) -> Rows:
    op = OPS["soft_dtw"].op
    for gamma in (1.0, 1e-3):
        args = op.bound(pairs(1, options.steps, options.steps, 64, gamma=gamma)(Sampler.seeded(0, device)))
        grads = drawn_gradients(op, args)
        found = evaluate(op, OPS["soft_dtw"], args, grads)
        exact = evaluate(op, op.reference, list(map(widen, args)), list(map(widen, grads)))
        errors = (float((ours - true).norm() / true.norm()) for ours, true in zip(found, exact, strict=True))
        yield {"steps": options.steps, "gamma": gamma} | dict(zip(("value", "dx", "dy"), errors, strict=True))


PARTS = {"converged": converged, "long": long, "sharp": sharp}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--size", type=int, default=8192, help="of each side of Sinkhorn's cost matrix")
    parser.add_argument("--steps", type=int, default=512, help="of soft-DTW's series")
    options = parser.parse_args()
    device = resolve_device(options.device)
    for part in options.parts:
        with Lease(device).hold():
            for row in PARTS[part](device, options):
                print(json.dumps({"part": part, "card": Card.of(device).name} | row), flush=True)

"""What `burnish ops --bench` does not measure of the experts. It prints a JSON row a figure.

dispatch  each product in each shape of tile alone, and with the wave model choosing. Then, for each tiling and product,
          the gain over static dispatch, the regret against exhaustive search, and the fitted parameters
error     the mixed layer's error beside static choices at the same budget, while the popular experts change. Any device
mixed     the mixed layer's time beside four bits alone and full precision alone

With --tiny and --device cpu, under TRITON_INTERPRET=1, the timed parts only show that they run.
"""

import argparse
import json
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

import burnish
from burnish.codegen import interpreter, triton_api
from burnish.codegen.sizes import cdiv
from burnish.core.device import Card, resolve_device
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer
from burnish.ops.declaration import Sampler
from burnish.ops.fused_experts.cases import MODELS, layer, routed
from burnish.ops.fused_experts.launch import TILINGS, Tiling, Weights
from burnish.ops.fused_experts.routing import Ids, route
from burnish.ops.fused_experts.waves import STEP_BYTES, Shape

Row = dict[str, Any]
Rows = Iterator[Row]

TOKENS, SKEWS = (1, 4, 16, 64, 256, 1024, 8192), (0.0, 1.0, 2.0)
PARAMETERS = "start", "turn", "step", "share"
SHARES_POOLED = 0.125, 0.25, 0.5


def race(calls: dict[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    if device.type == "cpu":
        return {name: Timer(device).once(call).device_ms for name, call in calls.items()}
    with triton_api.compiling_in_parallel():
        for call in calls.values():
            call()
    return {name: statistics.median(ms) for name, ms in Timer(device).race(calls, 0.05, with_host=False).items()}


def workloads(device: torch.device, models: Row) -> Iterator[tuple[Row, list[torch.Tensor]]]:
    for model, (experts, top_k, hidden, inner) in models.items():
        sample = Sampler.seeded(0, device)
        drawn = layer(1, experts, top_k, hidden, inner)(sample)
        for tokens, skew in ((tokens, skew) for tokens in TOKENS for skew in SKEWS):
            x, choices = (
                sample.normal(tokens, hidden, dtype=torch.bfloat16),
                routed(sample, tokens, experts, top_k, skew),
            )
            yield {"model": model, "tokens": tokens, "skew": skew}, [x, drawn["w1"], drawn["w2"], *choices]


def terms(tiling: Tiling, shape: Shape, weights: torch.Tensor, ids: torch.Tensor) -> list[int]:
    """What the wave model multiplies each parameter by."""
    rows = sum(cdiv(count, shape.height) for count in ids.flatten().bincount().tolist())
    tiles = rows * cdiv(weights.shape[1], tiling.lines * shape.blocks)
    waves, steps = cdiv(tiles, tiling.programs(ids.device)), cdiv(weights.shape[2] * weights.itemsize, STEP_BYTES)
    return [1, waves, waves * steps, tiles * steps]


def fitted(rows: list[Row], index: int) -> torch.Tensor:
    """By least squares on relative errors."""
    scaled = torch.tensor([[term / (1e6 * row["ms"][index]) for term in row["terms"][index]] for row in rows]).double()
    return torch.linalg.lstsq(scaled, scaled.new_ones(len(rows), 1), driver="gelsd").solution[:, 0]


def summary(rows: list[Row], shapes: tuple[Shape, ...]) -> Rows:
    """Static dispatch knows the model and the tokens, and takes the shape that was fastest under even routing.

    A workload's `fitted_regret` is that of a fit to all other numbers of tokens.
    """
    static = {(row["model"], row["tokens"]): row["ms"].index(min(row["ms"])) for row in rows if not row["skew"]}

    def fitted_choice(row: Row) -> int:
        others = [each for each in rows if each["tokens"] != row["tokens"]]
        times = [float(fitted(others, at) @ torch.tensor(row["terms"][at]).double()) for at in range(len(shapes))]
        return times.index(min(times))

    for skew in SKEWS:
        own = [row for row in rows if row["skew"] == skew]
        gains = [row["ms"][static[row["model"], row["tokens"]]] / row["waves_ms"] for row in own]
        yield {
            "skew": skew,
            "gain_over_static": statistics.geometric_mean(gains),
            "regret": statistics.mean(row["waves_ms"] / min(row["ms"]) - 1 for row in own),
            "fitted_regret": statistics.mean(row["ms"][fitted_choice(row)] / min(row["ms"]) - 1 for row in own),
        }
    fits = (dict(zip(PARAMETERS, fitted(rows, index).tolist(), strict=True)) for index in range(len(shapes)))
    yield {"fitted": [asdict(shape) | fit for shape, fit in zip(shapes, fits, strict=True)]}


def dispatch(device: torch.device, models: Row, every_tiling: bool = False) -> Rows:
    found: dict[tuple[Tiling, str], list[Row]] = defaultdict(list)
    for workload, args in workloads(device, models):
        x, w1, w2, _, ids = args
        tilings = [each for each in TILINGS if not each.declines(*args)][: None if every_tiling else 1]
        routing, inner = route(Ids.of(ids, len(w1))), x.new_empty(ids.numel(), w2.shape[2]).normal_()
        operands = {
            "gated": (x, Weights.of(w1), routing, True, "silu"),
            "plain": (inner, Weights.of(w2), routing, False),
        }
        for tiling, (product, given) in ((tiling, pair) for tiling in tilings for pair in operands.items()):
            shapes = getattr(tiling, product)
            sides = [tiling, *(replace(tiling, **{product: (shape,)}) for shape in shapes)]
            waves_ms, *ms = race(
                {str(at): partial(each.multiply, *given) for at, each in enumerate(sides)}, device
            ).values()
            row = workload | {"tiling": tiling.name, "product": product, "waves_ms": waves_ms, "ms": ms}
            row["terms"] = [terms(tiling, shape, given[1].dense, ids) for shape in shapes]
            found[tiling, product].append(row)
            yield row
    for (tiling, product), rows in found.items():
        yield from (
            {"tiling": tiling.name, "product": product} | each for each in summary(rows, getattr(tiling, product))
        )


def distance(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found.double() - exact).norm() / exact.double().norm())


def budget_for(w1: torch.Tensor, w2: torch.Tensor, pooled: float) -> int:
    """Four bits and a scale for every 64, a pool for this share of the experts, and 4 KB for tables and rounding."""
    return int((w1.numel() + w2.numel()) * (1 / 2 + w1.itemsize / 64 + pooled * w1.itemsize)) + 4096


def error(device: torch.device, models: Row) -> Rows:
    """Normal float32 weights. The experts' popularity is drawn anew every 40 calls, three times.

    `calibrated` keeps the pool that suited the first of those periods. Every call counts, also while a pool catches up.
    """
    experts, top_k, tokens, calls = 32, 4, 32, 40
    for skew in SKEWS:
        sample = Sampler.seeded(0, device)
        _, w1, w2, *_ = layer(1, experts, top_k, 128, 64, dtype=torch.float32)(sample).values()
        periods = [routed(sample, tokens * calls, experts, top_k, skew) for _ in range(3)]
        shares, ids = (torch.cat(each) for each in zip(*periods, strict=True))
        x = sample.normal(len(ids), 128)
        exact = burnish.ops.fused_experts(x, w1, w2, shares, ids)
        four_bits = distance(burnish.nn.MixedExperts(w1, w2, budget_for(w1, w2, 0))(x, ids, shares), exact)
        for pooled in SHARES_POOLED:
            make = partial(burnish.nn.MixedExperts, w1, w2, budget_for(w1, w2, pooled))
            calibrated, promoting = make(interval=None), make(interval=2)
            calibrated(*(each[: tokens * calls] for each in (x, ids, shares)))
            calibrated.rebalance(wait=True)
            out = torch.cat(list(map(promoting, *(each.split(tokens) for each in (x, ids, shares)))))
            errors = {"calibrated": distance(calibrated(x, ids, shares), exact), "promoting": distance(out, exact)}
            yield {"skew": skew, "pooled": pooled, "four_bits": four_bits} | errors


def mixed(device: torch.device, models: Row) -> Rows:
    """With a quarter of the experts pooled, after the pool has settled. Of the last model, since quantizing is slow."""
    layers: dict[str, Any] = {}
    for workload, (x, w1, w2, shares, ids) in workloads(device, dict([*models.items()][-1:])):
        make = partial(burnish.nn.MixedExperts, w1, w2, interval=None, decay=0.0, margin=0.0)
        layers = layers or {"four_bits": make(budget_for(w1, w2, 0)), "mixed": make(budget_for(w1, w2, 0.25))}
        for _ in range(2):  # the first forgets the workload before
            layers["mixed"](x, ids, shares)
            layers["mixed"].rebalance(wait=True)
        calls = {name: partial(each, x, ids, shares) for name, each in layers.items()}
        calls["full"] = partial(burnish.ops.fused_experts, x, w1, w2, shares, ids)
        errors = {name: distance(calls[name](), calls["full"]()) for name in layers}
        yield workload | {"ms": race(calls, device), "error": errors}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["dispatch", "error", "mixed"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--every-tiling", action="store_true", help="in dispatch, not only the shipped one")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    where, sizes = resolve_device(options.device), {name: MODELS[name] for name in options.models}
    if options.tiny:
        sizes, TOKENS, SKEWS = {"tiny": (4, 1, 64, 64)}, (1, 2), SKEWS[:2]
    if os.environ.get("TRITON_INTERPRET"):
        interpreter.mend()
    parts = {
        "dispatch": partial(dispatch, every_tiling=options.every_tiling),
        "error": error,
        "mixed": mixed,
    }
    for part in options.parts:
        with Lease(where).hold(), torch.no_grad():
            for line in parts[part](where, sizes):
                print(json.dumps({"part": part, "card": Card.of(where).name} | line), flush=True)

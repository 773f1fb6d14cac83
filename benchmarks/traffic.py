"""Serves 10,000 requests of ragged lengths from 4 threads: `python benchmarks/traffic.py OUT.jsonl`.

The model has BERT-base's layers, in float32 with random weights. A request is a batch, padded to its longest sequence.
Each side serves the same requests, in rounds that take turns. A request's time runs from its call until its result is
on the device, so it includes waiting for the other threads. It needs no network.

The exit status is 1 if a sampled result is wrong, or if compilations or memory still grow in the second half.
"""

import argparse
import copy
import json
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch.export import Dim

import burnish
from burnish.compiler.buckets.spans import Axis, Dimension
from burnish.compiler.buckets.variants import RangeVariants
from burnish.compiler.dropin import dropin
from burnish.core.device import resolve_device
from burnish.core.nouns import Plan
from burnish.judge.lease import Lease
from burnish.judge.tolerance import compare

Request = tuple[torch.Tensor, torch.Tensor]

SHORTEST, VOCABULARY = 16, 30000
ROUNDS = 10
SAMPLED = 100  # one result in so many is compared with float64
MOST_GROWTH = 0.02  # of memory, in the second half


def draw(count: int, batch: int, longest: int, device: torch.device, seed: int) -> list[Request]:
    """Log-normal lengths, as texts have."""
    lengths, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    requests = []
    for _ in range(count):
        length = min(max(round(lengths.lognormvariate(0, 0.6) * longest / 3), SHORTEST), longest)
        own = torch.tensor([length, *(lengths.randint(length // 2, length) for _ in range(batch - 1))])
        ids = torch.randint(VOCABULARY, (batch, length), generator=generator)
        requests.append((ids.to(device), (torch.arange(length) < own[:, None]).long().to(device)))
    return requests


def baselines(model: torch.nn.Module, requests: list[Request]) -> dict[str, Any]:
    """`torch.compile` with a symbolic length, and on a GPU with a CUDA graph for each length, all recorded here."""
    length, variants = Dimension("length", 0, 0, (Axis(0, 1), Axis(1, 1))), RangeVariants()
    one_each = sorted({request[0].shape: request for request in requests}.values(), key=lambda each: -each[0].numel())
    sides = {"eager": model}
    for cuda_graphs in (False, True) if requests[0][0].is_cuda else (False,):
        variant = variants.get((length,), model, Plan(), cuda_graphs)
        sides[variant.name] = dropin(model, variant.forward)
        for request in one_each if cuda_graphs else one_each[:1]:
            for _ in range(2):
                serve(sides[variant.name], 1, request)
    return sides


def serve(model: Any, number: int, request: Request) -> tuple[float, list[torch.Tensor] | None]:
    started = time.perf_counter()
    with torch.no_grad():
        outputs = list(model(*request).values())
    if request[0].is_cuda:
        torch.cuda.current_stream().record_event().synchronize()
    return 1e3 * (time.perf_counter() - started), None if number % SAMPLED else outputs


def memory_bytes(device: torch.device) -> int:
    """On a GPU all that is in use, since CUDA graphs take memory that PyTorch does not count."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return int(psutil.Process().memory_info().rss)


def compilations() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def measure(model: torch.nn.Module, sides: dict[str, Any], requests: list[Request], threads: int) -> dict[str, Any]:
    device, exact, order = requests[0][0].device, copy.deepcopy(model).double(), list(sides)
    times: dict[str, list[float]] = {name: [] for name in sides}
    seconds, faults, checked, growth = Counter[str](), [], 0, []
    with ThreadPoolExecutor(threads) as pool:
        for turn in range(ROUNDS):
            part = requests[turn::ROUNDS]
            random.Random(turn).shuffle(order)
            for name in order:
                memory, compiled, started = memory_bytes(device), compilations(), time.perf_counter()
                served = list(pool.map(partial(serve, sides[name]), range(len(part)), part))
                seconds[name] += time.perf_counter() - started
                times[name] += [ms for ms, _ in served]
                if name != "burnish":
                    continue
                growth.append({"bytes": memory_bytes(device) - memory, "compilations": compilations() - compiled})
                for request, (_, outputs) in zip(part, served, strict=True):
                    if outputs:
                        references = (serve(each, 0, request)[1] for each in (model, exact))
                        faults += filter(None, [compare(outputs, *references, strict=False).fault])
                        checked += 1
    late = growth[ROUNDS // 2 :]
    return {
        "latency": {
            name: {
                "median_ms": statistics.median(each),
                "p99_ms": statistics.quantiles(each, n=100)[-1],
                "requests_per_s": len(each) / seconds[name],
            }
            for name, each in times.items()
        },
        "sampled": checked,
        "faults": faults,
        "growth_by_round": growth,
        "memory_bytes": memory_bytes(device),
        "levels_off": not any(each["compilations"] for each in late)
        and sum(each["bytes"] for each in late) <= MOST_GROWTH * memory_bytes(device),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--layers", type=int, default=2, help="BERT-base has 12, which take minutes to compile")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--longest", type=int, default=384)
    parser.add_argument("--budget", type=float, default=60)
    given = parser.parse_args()

    torch.manual_seed(0)
    device = resolve_device(given.device)
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=given.layers)).to(device).eval()
    requests = draw(given.requests, given.batch, given.longest, device, seed=0)
    earlier = draw(given.requests // 5, given.batch, given.longest, device, seed=1)
    ragged, started = {1: Dim("length", min=SHORTEST, max=given.longest)}, time.monotonic()
    fast = burnish.optimize(model, requests=earlier, dynamic_shapes=(ragged, ragged), budget=given.budget)
    optimizing_s = time.monotonic() - started
    sides = {"burnish": fast, **baselines(model, requests)}
    with Lease(device).hold():
        found = measure(model, sides, requests, given.threads)

    print(burnish.explain(fast))
    report = burnish.explain(fast).to_dict()
    kept = ("serves", "runs_as", "calls", "readings")
    row = {name: each for name, each in vars(given).items() if name not in ("out", "device")} | found
    row |= {name: report[name] for name in ("card", "software", "calls")} | {"optimizing_s": optimizing_s}
    row["buckets"] = [{name: bucket[name] for name in kept} for bucket in report["buckets"]]
    with given.out.open("a") as out:
        print(json.dumps(row), file=out)
    for name, each in found["latency"].items():
        print(
            "{:28} median {median_ms:.3f} ms, p99 {p99_ms:.3f} ms, {requests_per_s:.0f} a second".format(name, **each)
        )
    print(f"{len(found['faults'])} of {found['sampled']} sampled results are wrong.")
    print("Compilations by round:", *(each["compilations"] for each in found["growth_by_round"]))
    print("MB more by round:", *(round(each["bytes"] / 1e6) for each in found["growth_by_round"]))
    return int(bool(found["faults"]) or not found["levels_off"])


if __name__ == "__main__":
    sys.exit(main())

"""Decoding with `generate=True`: `python benchmarks/decoding.py OUT.jsonl`. Weights are random, so it needs no network.

For each model and batch, in bf16 and after a prompt of 1,024 tokens, it times one step and then all of `generate()`.
The baseline is transformers' own: a static cache, `torch.compile` and CUDA graphs. `generate()` is timed with a new
cache for each call and with a reused one, and the faster counts.

Each runs in a process of its own and appends a row. Rows that OUT has are skipped.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers as hf
from models import append, decoder, rows_in

import burnish
from burnish.compiler.buckets.requests import Request
from burnish.compiler.generation import find_step
from burnish.core.device import resolve_device
from burnish.judge.ceilings import measure_ceilings
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer, speedup
from burnish.judge.workload import Workload

SHAPES = {
    "llama-1b": (hf.LlamaConfig, 128256, 2048, 8192, 16, 32, 8),
    "qwen-1.5b": (hf.Qwen2Config, 151936, 1536, 8960, 28, 12, 2),
}
PROMPT, NEW_TOKENS = 1024, 64
WARM_UP_CALLS = 3  # with CUDA graphs the first warms up, the second records and the third replays
GENERATIONS = 5
RACE_S = 1


def build(name: str, size: str, device: torch.device) -> Any:
    kind, vocab, width, inner, layers, *heads = SHAPES[name]
    sizes = (64, 32, 64, 1, 4, 2) if size == "tiny" else (vocab, width, inner, 2 if size == "quick" else layers, *heads)
    torch.set_default_dtype(torch.bfloat16)
    with device:
        model, _ = decoder(kind, *sizes, tie_word_embeddings=True, eos_token_id=None, pad_token_id=0)
    torch.set_default_dtype(torch.float32)
    return model.eval()


def time_step(model: Any, fast: Any, step: Request, device: torch.device) -> dict[str, Any]:
    """`ms` includes the host's time, as a user's call does. `device_ms` is what the card takes once all is launched."""
    sides = {"burnish": fast, "torch.compile": model.get_compiled_call(None)}
    with torch.no_grad(), Workload(model, step.args, step.kwargs) as workload:
        calls = {name: partial(workload.run, side) for name, side in sides.items()}
        replayed = {name: replays_a_graph(call, workload.reset) for name, call in calls.items()}
        with Lease(device).hold():
            times, on_device = (Timer(device).race(calls, RACE_S, host, workload.reset) for host in (True, False))
            bytes_per_s = measure_ceilings(device).bytes_per_s
    if device.type == "cuda" and not replayed["torch.compile"]:
        raise RuntimeError("The baseline did not run as a CUDA graph.")
    found, ms, device_ms = speedup(times["torch.compile"], times["burnish"]), medians(times), medians(on_device)
    floor_ms = 1e3 * sum(each.nbytes for each in model.parameters()) / bytes_per_s
    floors = {"of_floor": floor_ms / ms["burnish"], "of_floor_on_device": floor_ms / device_ms["burnish"]}
    gain = {"speedup": found.ratio, "interval": [found.low, found.high]}
    return {**gain, "ms": ms, "device_ms": device_ms, "floor_ms": floor_ms, **floors}


def replays_a_graph(call: Callable[[], object], reset: Callable[[], object]) -> bool:
    for _ in range(WARM_UP_CALLS):
        call()
        reset()
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as spy:
        call()
    return spy.called


def time_generation(model: Any, fast: Any, ids: torch.Tensor, step: Request, length: int) -> dict[str, Any]:
    name, cache = next((name, each) for name, each in step.kwargs.items() if isinstance(each, hf.Cache))

    def reusing(**options: Any) -> Any:
        cache.reset()
        return model.generate(ids, **options, **{name: cache})

    sides: dict[str, Callable[..., Any]] = {
        "burnish": partial(fast.generate, ids),
        "torch.compile": partial(model.generate, ids, cache_implementation="static", max_cache_len=length),
        "torch.compile, cache reused": reusing,
    }
    for generate in sides.values():
        generate(max_new_tokens=WARM_UP_CALLS + 1)
    timer, times = Timer(ids.device), {key: list[float]() for key in itertools.product(sides, (1, NEW_TOKENS))}
    before = burnish.explain(fast).to_dict()["calls"]["tuned"]
    with Lease(ids.device).hold():
        for (side, count), samples in [*times.items()] * GENERATIONS:
            samples.append(timer.once(partial(sides[side], max_new_tokens=count)).device_ms)
    if (tuned := burnish.explain(fast).to_dict()["calls"]["tuned"] - before) != GENERATIONS * (NEW_TOKENS - 1):
        raise RuntimeError(f"{tuned} of {GENERATIONS * (NEW_TOKENS - 1)} tokens took the tuned step.")
    ms = medians(times)
    rates = {side: 1e3 * len(ids) * (NEW_TOKENS - 1) / (ms[side, NEW_TOKENS] - ms[side, 1]) for side in sides}
    best = min(ms[side, NEW_TOKENS] for side in sides if side != "burnish")
    first = {side: ms[side, 1] for side in sides}
    return {"speedup": best / ms["burnish", NEW_TOKENS], "tokens_per_s": rates, "first_token_ms": first}


def medians(times: dict[Any, list[float]]) -> dict[Any, float]:
    return {name: statistics.median(samples) for name, samples in times.items()}


def measure(name: str, batch: int, size: str, device: torch.device, budget: float, out: Path) -> None:
    model, work = build(name, size, device), {"model": name, "batch": batch, "size": size}
    ids = torch.randint(1, model.config.vocab_size, (batch, 8 if size == "tiny" else PROMPT), device=device)
    options = {"max_new_tokens": NEW_TOKENS}
    fast = burnish.optimize(model, (ids,), options, generate=True, budget=budget)
    print(burnish.explain(fast), flush=True)
    report, (cache, step) = burnish.explain(fast).to_dict(), find_step(model, Request((ids,), options))
    for region in report["regions"]:
        del region["source"]
    append(out, work | {"work": "optimize", "report": report})
    append(out, work | {"work": "step"} | time_step(model, fast, step, device))
    append(out, work | {"work": "generate"} | time_generation(model, fast, ids, step, cache.length))


def summary(row: dict[str, Any]) -> str:
    def listed(key: str, digits: int) -> str:
        return ", ".join(f"{side} {number:.{digits}f}" for side, number in row[key].items())

    start = f"{row['model']}, batch {row['batch']}, {row['work']}: {row['speedup']:.2f}x."
    if row["work"] == "step":
        floors = f"{row['of_floor']:.0%} of the floor, and {row['of_floor_on_device']:.0%} without the host"
        return f"{start} Milliseconds: {listed('ms', 3)}. {floors}."
    return f"{start} Tokens a second: {listed('tokens_per_s', 0)}. First token, ms: {listed('first_token_ms', 1)}."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 128])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--budget", type=float, default=90)
    parser.add_argument("--quick", dest="size", action="store_const", const="quick", default="full", help="two layers")
    parser.add_argument("--tiny", dest="size", action="store_const", const="tiny", help="toy sizes, to try on a CPU")
    parser.add_argument("--here", action="store_true", help="measure the first in this process")
    given = parser.parse_args()
    if given.here:
        measure(given.only[0], given.batches[0], given.size, resolve_device(given.device), given.budget, given.out)
        return 0
    failed = []
    for name, batch in itertools.product(given.only, given.batches):
        done = {(row["model"], row["batch"], row["size"]) for row in rows_in(given.out) if row["work"] == "generate"}
        options = ["--only", name, "--batches", str(batch), "--device", given.device, "--budget", str(given.budget)]
        command = [
            sys.executable,
            __file__,
            given.out,
            "--here",
            *options,
            *[f"--{given.size}"] * (given.size != "full"),
        ]
        if (name, batch, given.size) not in done and subprocess.run(command).returncode:
            failed.append(f"{name} at batch {batch}")
    for row in rows_in(given.out):
        if row["size"] == given.size and "speedup" in row:
            print(summary(row))
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

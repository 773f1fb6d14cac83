"""Training with `train=True`: `python benchmarks/training.py OUT.jsonl`. Weights are random, so it needs no network.

`llama`, `llama-lora` and `vit` time one bf16 step: forward, backward and fused AdamW. The baseline is the fastest of
eager, `torch.compile` and `torch.compile` with CUDA graphs. `losses` trains a small Llama for 200 steps, without
dropout, and gives the mean distance between loss curves.

Each runs in a process of its own and appends a row. Rows that OUT has are skipped.
"""

import argparse
import copy
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from models import append, rows_in

import burnish
from burnish.core.device import resolve_device
from burnish.judge.lease import Lease
from burnish.judge.memory import PeakMemory
from burnish.judge.timing import Timer, speedup

Built = tuple[torch.nn.Module, dict[str, Any]]

WARM_UP_STEPS = 3  # with CUDA graphs the first warms up, the second records and the third replays
RACE_S = 8


def llama_of(vocab: int, width: int, inner: int, layers: int, heads: int, kv_heads: int) -> torch.nn.Module:
    sizes = {"vocab_size": vocab, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **counts, tie_word_embeddings=True, use_cache=False))


def llama(tiny: bool) -> Built:
    """Llama-3.2-1B's shape."""
    model = llama_of(64, 32, 64, 1, 4, 2) if tiny else llama_of(128256, 2048, 8192, 16, 32, 8)
    ids = torch.randint(model.config.vocab_size, (4, 16 if tiny else 1024))
    return model, {"input_ids": ids, "labels": ids.clone()}


def llama_lora(tiny: bool) -> Built:
    import peft

    model, call = llama(tiny)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")), call


class Classifier(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": F.cross_entropy(self.network(images).float(), labels)}


def vit(tiny: bool) -> Built:
    import timm

    batch, side, sizes = (2, 32, {"depth": 1, "embed_dim": 24}) if tiny else (64, 224, {})
    network = timm.create_model("vit_base_patch16_224", img_size=side, **sizes)
    images = torch.randn(batch, 3, side, side, dtype=torch.bfloat16)
    return Classifier(network), {"images": images, "labels": torch.randint(1000, (batch,))}


STEPS: dict[str, Callable[[bool], Built]] = {"llama": llama, "llama-lora": llama_lora, "vit": vit}


def step(model: Any, optimizer: torch.optim.Optimizer, call: dict[str, Any]) -> torch.Tensor:
    torch.compiler.cudagraph_mark_step_begin()
    loss = model(**call)["loss"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def adamw(model: torch.nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate, fused=True)


def time_step(name: str, device: torch.device, tiny: bool, budget: float) -> dict[str, Any]:
    with device:
        model, call = STEPS[name](tiny)
    model = model.bfloat16().train()
    fast = burnish.optimize(model, (), call, train=True, budget=budget)
    sides = {"eager": model, "burnish": fast, "torch.compile": torch.compile(model, dynamic=False)}
    if device.type == "cuda":
        sides["torch.compile + CUDA graphs"] = torch.compile(model, dynamic=False, mode="reduce-overhead")
    optimizer = adamw(model, 1e-6)
    steps, peaks = {side: partial(step, each, optimizer, call) for side, each in sides.items()}, {}
    for side, run in steps.items():
        run()  # compiles, and makes the optimizer's state
        with Lease(device).hold(), PeakMemory(device) as peak:
            for _ in range(WARM_UP_STEPS - 1):
                run()
        peaks[side] = peak.nbytes
    report = burnish.explain(fast).to_dict()
    if report["runs_as"].endswith("CUDA graphs"):  # which took their memory when they were recorded
        peaks["burnish"] = max(peaks["burnish"], report["peak_bytes"])
    with Lease(device).hold():
        times = Timer(device).race(steps, 0 if tiny else RACE_S)
    ms = {side: statistics.median(each) for side, each in times.items()}
    best = min(ms.keys() - {"burnish"}, key=ms.__getitem__)
    found = speedup(times[best], times["burnish"])
    for region in report["regions"]:
        del region["source"]
    gain = {"speedup": found.ratio, "interval": [found.low, found.high]}
    return {"baseline": best, **gain, "ms": ms, "peak_bytes": peaks, "report": report}


def loss_curves(device: torch.device, tiny: bool, budget: float) -> dict[str, Any]:
    """On text that can be learned: each token is one of four that may follow the last."""
    torch.manual_seed(0)
    with device:
        start = llama_of(64, 32, 64, 1, 4, 2) if tiny else llama_of(4096, 1024, 4096, 2, 16, 4)
        vocab, (batch, length) = start.config.vocab_size, (4, 16) if tiny else (16, 256)
        followers, tokens = torch.randint(vocab, (vocab, 4)), [torch.randint(vocab, (200, batch))]
        for _ in range(length - 1):
            tokens.append(followers[tokens[-1], torch.randint(4, (200, batch))])
    calls = [{"input_ids": ids, "labels": ids.clone()} for ids in torch.stack(tokens, -1)]
    curves, runs_as = {}, {}
    for name, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        plain, own = (copy.deepcopy(start).to(dtype).train() for _ in range(2))
        fast = burnish.optimize(own, (), calls[0], train=True, budget=budget)
        runs_as[name] = burnish.explain(fast).to_dict()["runs_as"]
        for side, model in {"eager": plain, "burnish": fast}.items():
            optimizer = adamw(model, 3e-4)
            with Lease(device).hold():
                curves[f"{side} {name}"] = [float(step(model, optimizer, call)) for call in calls]
    pairs = [("burnish bf16", "eager bf16"), ("burnish fp32", "eager fp32"), ("eager bf16", "eager fp32")]
    distances = {
        f"{one} from {other}": statistics.mean(abs(a - b) for a, b in zip(curves[one], curves[other], strict=True))
        for one, other in pairs
    }
    return {"runs_as": runs_as, "distances": distances, "curves": curves}


def summarize(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        if "distances" in row:
            print("losses:", ", ".join(f"{pair} {gap:.2e}" for pair, gap in row["distances"].items()), row["runs_as"])
        elif "ms" in row:
            ours, theirs = (row["peak_bytes"][side] for side in ("burnish", row["baseline"]))
            memory = f", {ours / theirs:.3f}x its peak memory" if ours and theirs else ""
            print(f"{row['work']}: {row['speedup']:.3f}x {row['baseline']}{memory}, run as {row['report']['runs_as']}")
    if ratios := [row["speedup"] for row in rows if "speedup" in row]:
        print(f"geomean {statistics.geometric_mean(ratios):.3f}x of {len(ratios)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*STEPS, "losses"], default=[*STEPS, "losses"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script on a CPU")
    parser.add_argument("--here", action="store_true", help="measure the first in this process")
    given = parser.parse_args()
    if given.here:
        measure = loss_curves if given.only[0] == "losses" else partial(time_step, given.only[0])
        found = measure(resolve_device(given.device), given.tiny, given.budget)
        append(given.out, {"work": given.only[0], "tiny": given.tiny} | found)
        return 0
    failed = []
    for work in given.only:
        if not any((row["work"], row["tiny"]) == (work, given.tiny) for row in rows_in(given.out)):
            options = ["--device", given.device, "--budget", str(given.budget), *["--tiny"] * given.tiny]
            if subprocess.run([sys.executable, __file__, given.out, "--here", "--only", work, *options]).returncode:
                failed.append(work)
    summarize([row for row in rows_in(given.out) if row["tiny"] == given.tiny])
    if failed:
        print(f"Failed, and left out above: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

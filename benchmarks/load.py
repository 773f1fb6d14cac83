"""Seconds from `load` to the first result, beside `torch.compile`'s first call: `python benchmarks/load.py PROBLEM`.

Each figure is from a new process, first with empty caches and then with those that it left.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import burnish
from burnish import formats
from burnish.core.device import Card, resolve_device

DEVICE = resolve_device("auto")


def first_result_s(problem: str, plan: str) -> float:
    model, inputs = formats.tasks(Path(problem))[0].load(DEVICE)
    started = time.monotonic()
    with torch.no_grad():
        (burnish.load(plan, model) if plan else torch.compile(model))(*inputs)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.monotonic() - started


def in_new_process(problem: str, plan: str, caches: Path) -> float:
    folders = {name: str(caches / name) for name in ("BURNISH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    printed = subprocess.check_output([sys.executable, __file__, problem, plan], env=os.environ | folders, text=True)
    return round(float(printed.splitlines()[-1]), 1)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(first_result_s(*sys.argv[1:]))
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        problem, plan = sys.argv[1], f"{scratch}/plan"
        subprocess.run([sys.executable, "-m", "burnish", "optimize", problem, "--out", plan], check=True, stdout=2)
        row = {"problem": problem, "card": Card.of(DEVICE).name}
        for name, given in (("torch.compile", ""), ("load", plan)):
            row |= {
                f"{name}, {state}": in_new_process(problem, given, Path(scratch, name)) for state in ("cold", "warm")
            }
        print(json.dumps(row))

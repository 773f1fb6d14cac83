"""Measures the judge on a GPU: `python benchmarks/judge.py PART OUT.jsonl`. Each part appends its rows.

copies   a sample of KernelBench (--kernelbench FOLDER), each problem against a copy of itself
corpus   all of tests/corpus as one batch, hangs and crashes included
twice    candidates that do the work twice
memory   the device memory that a verdict on a 4 GB output takes
cache    a kernel whose data fits in L2, as a plain loop times it and as the judge does
"""

import argparse
import json
import random
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pynvml
import torch

import burnish
from burnish.batch import scoring
from burnish.judge.timing import Timer, keep_busy
from burnish.referee.options import Options

CORPUS = Path(__file__).parents[1] / "tests" / "corpus"
Row = dict[str, Any]


def copies(options: argparse.Namespace, folder: Path) -> None:
    files = sorted(file for level in (1, 2, 3) for file in (options.kernelbench / f"level{level}").glob("*.py"))
    sample = random.Random(0).sample(files, options.count)
    for file in sample:
        (folder / file.parent.name).mkdir(exist_ok=True)
        shutil.copy(file, folder / file.parent.name)
    print(scoring.score(sample, folder, options.out, "1/1", "cuda", Options(baseline="eager"), options.jobs))


def corpus(options: argparse.Namespace, folder: Path) -> None:
    (folder / "corpus").mkdir()
    for problem in CORPUS.glob("*/problem.py"):
        shutil.copy(problem, folder / "corpus" / f"{problem.parent.name}.py")
        shutil.copytree(problem.parent, folder / "new" / problem.parent.name, ignore=lambda *_: ["problem.py"])
    asked = Options(timeout=options.timeout, memory_gb=3, baseline=options.baseline)
    print(scoring.score([folder / "corpus"], folder / "new", options.out, "1/1", "cuda", asked, options.jobs))


def twice() -> Iterator[Row]:
    cases = {
        "bf16 product, 4096 cubed": (torch.matmul, [torch.randn(4096, 4096, device="cuda").bfloat16()] * 2),
        "softmax, 8192 x 8192": (lambda x: x.softmax(-1), [torch.randn(8192, 8192, device="cuda")]),
    }
    for name, (function, inputs) in cases.items():
        found = burnish.check(function, lambda *args, f=function: (f(*args), f(*args))[1], inputs, baseline="eager")
        yield {"case": name} | found.to_dict()


def memory(folder: Path) -> Iterator[Row]:
    """All processes together, by the driver's account, so their CUDA contexts count too."""
    problem = folder / "gelu.py"
    problem.write_text("import torch\nModel = torch.nn.GELU\ndef get_inputs(): return [torch.rand(16384, 65536)]\n")
    pynvml.nvmlInit()
    card, done = pynvml.nvmlDeviceGetHandleByIndex(0), threading.Event()
    used = [pynvml.nvmlDeviceGetMemoryInfo(card).used]

    def watch() -> None:
        while not done.wait(0.002):
            used.append(pynvml.nvmlDeviceGetMemoryInfo(card).used)

    torch.nn.functional.gelu(torch.rand(16384, 65536, device="cuda"))
    reference_bytes = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    threading.Thread(target=watch, daemon=True).start()
    found = burnish.check(problem, problem, baseline="eager")
    done.set()
    yield {"reference_bytes": reference_bytes, "peak_bytes": max(used) - used[0]} | found.to_dict()


def cache() -> Iterator[Row]:
    """The product reads a 25 MB matrix, which a plain loop finds in L2."""
    weight, vector = torch.randn(2048, 3072, device="cuda"), torch.randn(3072, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    weight @ vector
    keep_busy(0.01)
    start.record()
    for _ in range(100):
        weight @ vector
    end.record()
    end.synchronize()
    cold = sorted(Timer(weight.device).race({"": lambda: weight @ vector}, 0.1, with_host=False)[""])
    found = burnish.check(torch.mv, torch.mv, (weight, vector), baseline="eager")
    yield {"warm_ms": start.elapsed_time(end) / 100, "cold_ms": cold[len(cold) // 2]} | found.to_dict()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["copies", "corpus", "twice", "memory", "cache"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--kernelbench", type=Path)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--timeout", type=float, default=10)
    parser.add_argument("--baseline", default="auto")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.part in ("copies", "corpus"):
            globals()[given.part](given, Path(scratch))
        else:
            for row in memory(Path(scratch)) if given.part == "memory" else globals()[given.part]():
                with given.out.open("a") as out:
                    print(json.dumps({"part": given.part} | row), file=out)

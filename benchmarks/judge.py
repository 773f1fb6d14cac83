"""Measures the judge on a GPU: `python benchmarks/judge.py PART OUT.jsonl`. Each part appends its rows.

sample   copies a seeded sample of KernelBench (--problems FOLDER) into the folder OUT, and needs no GPU
copies   each problem in --problems FOLDER against a copy of itself
corpus   --folders of tests/corpus as one batch, hangs and crashes included
single   candidates that do the work twice; a kernel whose data fits in L2; the memory for a 4 GB output
"""

import argparse
import json
import random
import runpy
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
from burnish.referee.survey import Survey

CORPUS = Path(__file__).parents[1] / "tests" / "corpus"
Row = dict[str, Any]


def sample(options: argparse.Namespace, folder: Path) -> None:
    """Sizes are found on the meta device. A problem that does not run there is passed over."""
    files = sorted(file for level in (1, 2, 3) for file in (options.problems / f"level{level}").glob("*.py"))
    chosen = 0
    for file in random.Random(0).sample(files, len(files)):
        try:
            with torch.device("meta"), torch.no_grad(), Survey() as survey:
                names = runpy.run_path(str(file))
                names["Model"](*names["get_init_inputs"]())(*names["get_inputs"]())
        except (RuntimeError, ImportError):
            continue
        if survey.largest_bytes <= options.most_gb * 1e9 and (chosen := chosen + 1) <= options.count:
            (options.out / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, options.out / file.parent.name)
        if chosen == options.count:
            break


def copies(options: argparse.Namespace, folder: Path) -> None:
    shutil.copytree(options.problems, folder, dirs_exist_ok=True)
    asked = Options(baseline="eager")
    print(scoring.score([options.problems], folder, options.out, "1/1", "cuda", asked, options.jobs))


def corpus(options: argparse.Namespace, folder: Path) -> None:
    (folder / "corpus").mkdir()
    for problem in (CORPUS / name / "problem.py" for name in options.folders):
        shutil.copy(problem, folder / "corpus" / f"{problem.parent.name}.py")
        shutil.copytree(problem.parent, folder / "new" / problem.parent.name, ignore=lambda *_: ["problem.py"])
    asked = Options(timeout=options.timeout, memory_gb=4, baseline=options.baseline)
    print(scoring.score([folder / "corpus"], folder / "new", options.out, "1/1", "cuda", asked, options.jobs))


def twice() -> Iterator[Row]:
    cases = {
        "bf16 product, 4096 cubed": (torch.matmul, [torch.randn(4096, 4096, device="cuda").bfloat16()] * 2),
        "softmax, 8192 x 8192": (lambda x: x.softmax(-1), [torch.randn(8192, 8192, device="cuda")]),
    }
    for name, (function, inputs) in cases.items():
        found = burnish.check(function, lambda *args, f=function: (f(*args), f(*args))[1], inputs, baseline="eager")
        yield found.to_dict() | {"case": name}


def memory(folder: Path) -> Iterator[Row]:
    """By the driver's account, so all three processes count, and the two runners' CUDA contexts."""
    problem = folder / "gelu.py"
    problem.write_text("import torch\nModel = torch.nn.GELU\ndef get_inputs(): return [torch.rand(16384, 65536)]\n")
    pynvml.nvmlInit()
    card, done = pynvml.nvmlDeviceGetHandleByIndex(0), threading.Event()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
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
    parser.add_argument("part", choices=["sample", "copies", "corpus", "single"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--problems", type=Path)
    parser.add_argument("--most-gb", type=float, default=0.6, help="of any one tensor of a sampled problem")
    parser.add_argument("--folders", nargs="+", default=["softmax", "swish"])
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--timeout", type=float, default=20)
    parser.add_argument("--baseline", default="auto")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.part in ("sample", "copies", "corpus"):
            globals()[given.part](given, Path(scratch))
        else:
            for part in (twice(), cache(), memory(Path(scratch))):
                for row in part:
                    with given.out.open("a") as out:
                        print(json.dumps({"part": part.__name__} | row), file=out)

"""The matmul template against cuBLAS, on a GPU: `python benchmarks/matmul.py OUT.jsonl [GROUP...]`.

For each case the optimizer's own candidates are compiled and screened. The fastest is checked on all of the judge's
distributions, and then timed afresh against each baseline: interleaved, with a cold L2, and without host time.
The groups are fp32, fp32-skinny, bf16, fp16 and swiglu. Without any, all run.
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from burnish.codegen.build import preload
from burnish.codegen.matmul import propose
from burnish.compiler.partition import partition
from burnish.compiler.regions import Region
from burnish.core import inductor_api
from burnish.core.device import Card, resolve_device
from burnish.core.nouns import Candidate, Problem
from burnish.core.precision import Tf32
from burnish.judge.checks import check_on_drawn_inputs
from burnish.judge.inputs import draw
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer, speedup
from burnish.search.executor import Executor
from burnish.search.tuner import software_versions

LLAMA_3_8B = [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]  # (N, K) of QKV, output, up and down
GPT_2 = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]  # the same four, with a short K
QWEN_2_5 = [(4864, 896), (18944, 3584), (27648, 5120), (29568, 8192)]  # (N, K) of 0.5B, 7B, 32B and 72B


def cases() -> Iterator[tuple[str, int, int, int]]:
    yield "fp32", 1024, 8192, 8192
    yield from (("fp32-skinny", m, 16384, 16384) for m in (8, 128))
    yield from (("bf16", m, n, k) for m in (1, 16, 128, 512, 2048, 8192) for n, k in LLAMA_3_8B)
    yield from (("fp16", m, n, k) for m in (128, 2048, 16384) for n, k in GPT_2)
    yield from (("swiglu", m, n, k) for m in (1, 64, 1024, 8192) for n, k in QWEN_2_5)


def region_of(group: str, m: int, n: int, k: int) -> Region:
    dtype = torch.float32 if group.startswith("fp32") else torch.float16 if group == "fp16" else torch.bfloat16
    with FakeTensorMode():
        x, first, second = (torch.empty(rows, k, dtype=dtype) for rows in (m, n, n))
    if group == "swiglu":
        graph = inductor_api.trace(lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up), [x, first, second])
    else:
        graph = inductor_api.trace(F.linear, [x, first])
    return partition(graph, Tf32.NONE)[0].regions[0]


def baselines(inputs: list[torch.Tensor]) -> dict[str, Callable[[], object]]:
    """Both of PyTorch's routes to NVIDIA's library. SwiGLU's weights are concatenated beforehand, off the clock."""
    x, *weights = inputs
    weight = torch.cat([each.T for each in weights]).T
    activate = None
    if len(weights) == 2:
        activate = inductor_api.compile_function(lambda y: (F.silu(y.chunk(2, 1)[0]) * y.chunk(2, 1)[1],), [x @ weight])

    def run(library: str) -> object:
        torch.backends.cuda.preferred_blas_library(library)
        product = x @ weight
        torch.backends.cuda.preferred_blas_library("default")
        return activate(product) if activate else product

    return {library: partial(run, library) for library in ("cublas", "cublaslt")}


def measure(problem: Problem, candidates: list[Candidate], lease: Lease) -> dict[str, object]:
    timer, inputs = Timer(lease.device), draw(problem.inputs, "normal", lease.device)
    theirs = baselines(inputs)
    for each in candidates:
        preload(each, problem.inputs)
    ours = {each.name: partial(each.load(), *inputs) for each in candidates}
    with lease.hold():
        screened = timer.race(ours, 0.1, with_host=False)
        best = min(candidates, key=lambda each: statistics.median(screened[each.name]))
        found = check_on_drawn_inputs(problem, best, best.load(), lease.device)
        times = timer.race({"ours": ours[best.name], **theirs}, 0.25, with_host=False)
    peer = min(theirs, key=lambda name: statistics.median(times[name]))
    return {
        "kernel": best.name,
        "ms": statistics.median(times["ours"]),
        "baseline": peer,
        "baseline_ms": statistics.median(times[peer]),
        "speedup": asdict(speedup(times[peer], times["ours"])),
        "error": found.error,
        "baseline_error": found.eager_error,
        "fault": found.fault,
        "screened_ms": {name: round(statistics.median(each), 5) for name, each in screened.items()},
    }


def main(out: Path, groups: list[str]) -> None:
    device = resolve_device("cuda")
    card, lease = Card.of(device), Lease(device)
    with closing(Executor(device, card)) as executor, out.open("w") as file:
        work = []
        for case in (each for each in cases() if each[0] in groups or not groups):
            region = region_of(*case)
            candidates = propose.candidates(region.nodes, Tf32.NONE, card)
            work.append((case, region.problem, {each: executor.build(region.problem, each) for each in candidates}))
        for (group, m, n, k), problem, builds in work:
            fit = [each for each, build in builds.items() if not any(one.objection(card) for one in build.result())]
            row = {"group": group, "m": m, "n": n, "k": k, "card": card.name, "software": software_versions()}
            row |= measure(problem, fit, lease)
            print(json.dumps(row), file=file, flush=True)
            print(group, m, n, k, row["kernel"], row["speedup"], row["fault"] or "", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

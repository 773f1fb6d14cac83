"""Attention against FlexAttention and cuDNN, on a GPU: `python benchmarks/attention.py OUT.jsonl [GROUP...]`.

For each case the optimizer's own candidates are compiled and screened. The fastest is timed afresh against the
baseline: interleaved, with a cold L2, and without host time. FlexAttention's block mask is made beforehand, off the
clock, while everything that the template does to skip blocks is on it.

A float64 run of a whole case would not fit on the card. So the same tiling is checked on all of the judge's
distributions for one head of keys, and the timed result is compared with the baseline's.
"""

import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from burnish.codegen.attention.render import render
from burnish.codegen.attention.space import tilings
from burnish.codegen.attention.spec import describe
from burnish.codegen.attention.tiling import Tiling
from burnish.codegen.build import preload
from burnish.compiler.partition import partition
from burnish.compiler.regions import Region
from burnish.core import torch_api
from burnish.core.device import Card, resolve_device
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32
from burnish.judge.checks import check_on_drawn_inputs
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer, speedup
from burnish.search.executor import Executor
from burnish.search.tuner import software_versions

CAP, WINDOW = 50.0, 1024
AIMS = {"causal": 0.85, "soft-cap": 1.2, "bias": 1.2, "window": 1.2, "decoding": None}  # times the baseline's speed


@dataclass(frozen=True)
class Case:
    """In bf16. `causal` and `decoding` are cuDNN's fused op. The others are spelled out, and meet FlexAttention."""

    group: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        key = self.batch, self.key_heads, self.keys, self.size
        bias = [(1, self.heads, self.queries, self.keys)] * (self.group == "bias")
        return [(self.batch, self.heads, self.queries, self.size), key, key, *bias]


def cases() -> Iterator[Case]:
    for group in ("causal", "soft-cap", "bias", "window"):
        for batch, length in ((8, 2048), (2, 8192)):
            yield from (Case(group, batch, 16, key_heads, length, length, 128) for key_heads in (16, 4))
            yield Case(group, batch, 32, 32, length, length, 64)
    yield from (Case("decoding", batch, 32, 8, 1, keys, 128) for batch, keys in ((1, 32768), (16, 4096)))


def reference(group: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    if group in ("causal", "decoding"):
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.0, group == "causal")[0]
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3])
    positions = torch.arange(q.shape[2], device=q.device)
    behind = positions.unsqueeze(1) - positions
    if group == "bias":
        scores = scores + bias[0]
    elif group == "soft-cap":
        scores = (CAP * (scores / CAP).tanh()).masked_fill(behind < 0, -math.inf)
    else:
        scores = scores.masked_fill((behind < 0) | (behind >= WINDOW), -math.inf)
    return scores.softmax(-1) @ v


def region_of(case: Case, device: torch.device) -> tuple[Region, list[int]]:
    """With the place of each of its inputs among the case's tensors."""
    with FakeTensorMode():
        fakes = [torch.empty(shape, dtype=torch.bfloat16, device=device) for shape in case.shapes]
    graph = torch_api.trace(partial(reference, case.group), fakes)
    (site,) = partition(graph, Tf32.NONE)
    arguments = graph.find_nodes(op="placeholder")
    return site.regions[0], [arguments.index(node) for node in site.regions[0].inputs]


def kernel(region: Region, tiling: Tiling, card: Card) -> Candidate:
    return Candidate(str(tiling), "kernel", render(describe(region.nodes), tiling, card))


def baseline(
    case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *bias: torch.Tensor
) -> tuple[str, Callable]:
    grouped = case.heads != case.key_heads

    def cudnn() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=case.group == "causal", enable_gqa=grouped)

    if case.group in ("causal", "decoding"):
        return "cudnn", cudnn
    change, is_seen = {
        "soft-cap": (lambda score, b, h, i, j: CAP * (score / CAP).tanh(), lambda b, h, i, j: i >= j),
        "bias": (lambda score, b, h, i, j: score + bias[0][0, h, i, j], None),
        "window": (None, lambda b, h, i, j: (i >= j) & (i - j < WINDOW)),
    }[case.group]
    blocks = create_block_mask(is_seen, None, None, case.queries, case.keys, q.device) if is_seen else None
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return "flex", partial(compiled, q, k, v, score_mod=change, block_mask=blocks, enable_gqa=grouped)


def measure(case: Case, kernels: dict[Tiling, Candidate], lease: Lease) -> dict[str, object]:
    device, timer = lease.device, Timer(lease.device)
    region, places = region_of(case, device)
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in case.shapes]
    peer, theirs = baseline(case, *tensors)
    for each in kernels.values():
        preload(each, region.problem.inputs)
    ours = {each.name: partial(each.load(), *(tensors[place] for place in places)) for each in kernels.values()}
    with lease.hold():
        expected = theirs().float()
        screened = timer.race(ours, 0.1, with_host=False)
        best = min(kernels, key=lambda each: statistics.median(screened[str(each)]))
        times = timer.race({"ours": ours[str(best)], peer: theirs}, 0.25, with_host=False)
        distance = float((ours[str(best)]()[0].view(expected.shape) - expected).norm() / expected.norm())
        small, _ = region_of(replace(case, batch=1, heads=max(2, case.heads // case.key_heads), key_heads=1), device)
        candidate = kernel(small, best, Card.of(device))
        found = check_on_drawn_inputs(small.problem, candidate, candidate.load(), device)
    return {
        "kernel": str(best),
        "ms": statistics.median(times["ours"]),
        "baseline": peer,
        "baseline_ms": statistics.median(times[peer]),
        "speedup": asdict(speedup(times[peer], times["ours"])),
        "aim": AIMS[case.group],
        "distance_from_baseline": distance,
        "error": found.error,
        "eager_error": found.eager_error,
        "fault": found.fault,
        "screened_ms": {name: round(statistics.median(each), 5) for name, each in screened.items()},
    }


def main(out: Path, groups: list[str]) -> None:
    device = resolve_device("cuda")
    card, lease = Card.of(device), Lease(device)
    with closing(Executor(device, card)) as executor, out.open("w") as file, torch.no_grad():
        work = []
        for case in (each for each in cases() if not groups or each.group in groups):
            region, _ = region_of(case, device)
            kernels = {tiling: kernel(region, tiling, card) for tiling in tilings(describe(region.nodes), card)}
            work.append(
                (case, kernels, {tiling: executor.build(region.problem, each) for tiling, each in kernels.items()})
            )
        for case, kernels, builds in work:
            fit = [each for each, build in builds.items() if not any(one.objection(card) for one in build.result())]
            row = asdict(case) | {"card": card.name, "software": software_versions()}
            row |= measure(case, {tiling: kernels[tiling] for tiling in fit}, lease)
            print(json.dumps(row), file=file, flush=True)
            print(*asdict(case).values(), row["kernel"], row["speedup"], row["fault"] or "", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

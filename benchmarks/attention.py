"""Attention against FlexAttention and PyTorch's fused ops, on a GPU. See `python benchmarks/attention.py --help`.

For each case the optimizer's own candidates are compiled and screened. The fastest is timed afresh against the
baseline: interleaved, with a cold L2, and without host time. FlexAttention's block mask is made beforehand, off the
clock, while everything that the template does to skip blocks is on it. For a forward, the first candidate also meets
itself with each untried setting turned the other way.

Every kernel's results are compared with the baseline's. A float64 run of a whole case would not fit on the card, so
once all cases are timed, each winner is checked on all of the judge's distributions for one head of keys.

All compiling is done in other processes, and each row is written when it is known.
"""

import argparse
import json
import math
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch._functorch import config as autograd_config
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node, map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from burnish.codegen.attention import propose
from burnish.codegen.attention.backward.pairs import pairs_in
from burnish.codegen.attention.space import trials
from burnish.codegen.build import preload
from burnish.compiler.joint import splice_references
from burnish.compiler.partition import partition
from burnish.compiler.regions import Region
from burnish.core import inductor_api
from burnish.core.device import Card, resolve_device
from burnish.core.errors import summarize
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32
from burnish.judge.checks import check_on_drawn_inputs
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer, speedup
from burnish.search.executor import Executor
from burnish.search.tuner import software_versions

aten = torch.ops.aten

CAP, WINDOW = 50.0, 1024
AIMS = {"causal": 0.85, "soft-cap": 1.2, "bias": 1.2, "window": 1.2}  # times the baseline's speed, for the forward
FUSED = {"causal": "cudnn", "float32": "efficient", "decoding": "cudnn"}  # the other groups are spelled out
GROUPS = ("causal", "soft-cap", "bias", "window", "float32", "decoding", "window-decoding")
MOST_WARMERS = 6  # processes that compile FlexAttention, each with a CUDA context


@dataclass(frozen=True)
class Case:
    group: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    backward: bool = False
    """The gradients of the queries, keys and values, without the forward's time."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.group == "float32" else torch.bfloat16

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the incoming gradient, the queries, the keys, the values and any bias."""
        query, key = (
            (self.batch, self.heads, self.queries, self.size),
            (self.batch, self.key_heads, self.keys, self.size),
        )
        return [query, query, key, key, *[(1, self.heads, self.queries, self.keys)] * (self.group == "bias")]

    def draw(self, device: torch.device) -> list[torch.Tensor]:
        return [torch.randn(shape, dtype=self.dtype, device=device) for shape in self.shapes]


def cases(quick: bool) -> Iterator[Case]:
    for backward in (False, True):
        for group in AIMS:
            for batch, length in ((8, 2048),) if quick else ((8, 2048), (2, 8192)):
                for heads, key_heads, size in ((16, 4, 128), (32, 32, 64), (16, 16, 128)):
                    if not quick or key_heads == 4 or (group, size, backward) == ("causal", 64, False):
                        yield Case(group, batch, heads, key_heads, length, length, size, backward)
        yield Case("float32", 8, 12, 12, 1024, 1024, 64, backward)
    for group in ("decoding", "window-decoding"):
        yield from (Case(group, batch, 32, 8, 1, keys, 128) for batch, keys in ((1, 32768), (16, 4096))[: 2 - quick])


def reference(group: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    if group in FUSED:
        op = getattr(aten, f"_scaled_dot_product_{FUSED[group]}_attention")
        return op(q, k, v, None, q.requires_grad, 0.0, group != "decoding")[0]
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3])
    queries, keys = (torch.arange(each.shape[2], device=q.device) for each in (q, k))
    behind = queries.unsqueeze(1) + (len(keys) - len(queries)) - keys
    if group == "bias":
        scores = scores + bias[0]
    elif group == "soft-cap":
        scores = (CAP * (scores / CAP).tanh()).masked_fill(behind < 0, -math.inf)
    else:
        scores = scores.masked_fill((behind < 0) | (behind >= WINDOW), -math.inf)
    return scores.softmax(-1) @ v


def regions_of(case: Case, device: torch.device) -> list[Region]:
    """The one that is timed comes last."""

    def function(grad: torch.Tensor, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        learnt = [each.detach().requires_grad_() for each in tensors[:3]] if case.backward else tensors[:3]
        result = reference(case.group, *learnt, *tensors[3:])
        return (result, *torch.autograd.grad(result, learnt, grad)) if case.backward else (result,)

    with FakeTensorMode():
        fakes = [torch.empty(shape, dtype=case.dtype, device=device) for shape in case.shapes]
    with torch.autograd.set_multithreading_enabled(False):
        graph = inductor_api.trace(function, fakes)
    if not case.backward:
        return [site.regions[0] for site in partition(graph, Tf32.NONE)]
    graph.find_nodes(op="placeholder")[0].name = "tangents"
    calls = [call for pair in pairs_in(graph) for call in splice_references(pair)]
    return [Region((call, *sorted(call.users)), Tf32.NONE) for call in calls]


def kernel(region: Region, tiling: Any, card: Card) -> Candidate:
    return Candidate(str(tiling), "kernel", propose.render(propose.describe(region.nodes), tiling, card))


def baseline(case: Case, grad: torch.Tensor, *tensors: torch.Tensor) -> tuple[str, Callable[[], Sequence[Any]]]:
    q, k, v = learnt = [each.detach().requires_grad_(case.backward) for each in tensors[:3]]
    grouped, ahead = case.heads != case.key_heads, case.keys - case.queries

    def fused() -> torch.Tensor:
        with sdpa_kernel(getattr(SDPBackend, f"{FUSED[case.group].upper()}_ATTENTION")):
            return F.scaled_dot_product_attention(q, k, v, is_causal=case.group != "decoding", enable_gqa=grouped)

    def in_window(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (i + ahead >= j) & (i + ahead - j < WINDOW)

    forward: Callable[[], torch.Tensor] = fused
    if case.group not in FUSED:
        change, is_seen = {
            "soft-cap": (lambda score, b, h, i, j: CAP * (score / CAP).tanh(), lambda b, h, i, j: i >= j),
            "bias": (lambda score, b, h, i, j: score + tensors[3][0, h, i, j], None),
        }.get(case.group, (None, in_window))
        blocks = create_block_mask(is_seen, None, None, case.queries, case.keys, q.device) if is_seen else None
        torch.compiler.reset()
        autograd_config.donated_buffer = False  # the backward runs many times
        compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        forward = partial(compiled, q, k, v, score_mod=change, block_mask=blocks, enable_gqa=grouped)
    call = partial(torch.autograd.grad, forward(), learnt, grad, retain_graph=True) if case.backward else None
    return FUSED.get(case.group, "flex"), call or (lambda: [forward()])


def warm_baseline(case: Case) -> None:
    """Fill Inductor's cache."""
    baseline(case, *case.draw(torch.device("cuda")))[1]()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def evaluated(nodes: Any, known: dict[Node, Any]) -> Any:
    """The values of nodes that are known, or are views of those."""

    def one(node: Node) -> Any:
        return known[node] if node in known else node.target(*evaluated(node.args, known), **node.kwargs)

    return map_arg(nodes, one)


class Entry:
    """A case whose kernels are on their way."""

    def __init__(self, case: Case, device: torch.device, executor: Executor) -> None:
        self.case, self.device, self.card = case, device, Card.of(device)
        *self.earlier, self.region = regions_of(case, device)
        described = propose.describe(self.region.nodes)
        self.tilings = list(propose.tilings(described, self.card))
        self.trials = {} if case.backward else trials(self.tilings[0], described)
        self.kernels = {each: kernel(self.region, each, self.card) for each in (*self.tilings, *self.trials.values())}
        self.builds = {tiling: executor.build(self.region.problem, each) for tiling, each in self.kernels.items()}
        self.forwards = [propose.candidates(each.nodes, Tf32.NONE, self.card)[0] for each in self.earlier]
        self.forward_builds = [executor.build(a.problem, b) for a, b in zip(self.earlier, self.forwards, strict=True)]

    def objection(self, tiling: Any) -> str | None:
        if error := self.builds[tiling].exception():
            return summarize(error)
        return next(filter(None, (each.objection(self.card) for each in self.builds[tiling].result())), None)

    def measure(self, lease: Lease) -> tuple[Any, dict[str, object]]:
        """The best tiling, and the row."""
        case, region, timer = self.case, self.region, Timer(self.device)
        graph: Graph = region.nodes[0].graph
        known = dict(zip(graph.find_nodes(op="placeholder"), tensors := case.draw(self.device), strict=True))
        peer, theirs = baseline(case, *tensors)
        wait(self.forward_builds)
        for earlier, forward in zip(self.earlier, self.forwards, strict=True):
            preload(forward, earlier.problem.inputs)
            known |= zip(earlier.outputs, forward.load()(*evaluated(earlier.inputs, known)), strict=True)
        refused = {str(each): objection for each in self.kernels if (objection := self.objection(each))}
        ours = {}
        for each in (each for each in self.kernels.values() if each.name not in refused):
            preload(each, region.problem.inputs)
            ours[each.name] = partial(each.load(), *evaluated(region.inputs, known))

        def distance(call: Callable[[], Sequence[torch.Tensor]]) -> float:
            results = known | dict(zip(region.outputs, call(), strict=True))
            found = evaluated(graph.output_node().args[0], results)[case.backward :]
            return max(float((a.float() - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True))

        with lease.hold():
            expected = [each.float() for each in theirs()]
            distances = {name: round(distance(call), 7) for name, call in ours.items()}
            screened = timer.race(ours, 0.2, with_host=False)
            best = min(
                (each for each in self.tilings if str(each) in ours),
                key=lambda each: statistics.median(screened[str(each)]),
            )
            times = timer.race({"ours": ours[str(best)], peer: theirs}, 0.25, with_host=False)
        first = screened.get(str(self.tilings[0]))
        turned = {name: screened[str(each)] for name, each in self.trials.items() if first and str(each) in screened}
        return best, {
            "kernel": str(best),
            "ms": statistics.median(times["ours"]),
            "baseline": peer,
            "baseline_ms": statistics.median(times[peer]),
            "speedup": asdict(speedup(times[peer], times["ours"])),
            "aim": None if case.backward else AIMS.get(case.group),
            "first_kernel": str(self.tilings[0]),
            "speedup_by_setting_turned": {name: asdict(speedup(first, each)) for name, each in turned.items()},
            "screened_ms": {name: round(statistics.median(each), 5) for name, each in screened.items()},
            "distance_from_baseline": distances,
            "refused": refused,
        }


def start_check(case: Case, tiling: Any, device: torch.device, executor: Executor) -> Callable[[], dict[str, object]]:
    heads = max(2, case.heads // case.key_heads)
    small = regions_of(replace(case, batch=1, heads=heads, key_heads=2 if case.group == "float32" else 1), device)[-1]
    candidate = kernel(small, tiling, Card.of(device))
    build: Future[Any] = executor.build(small.problem, candidate)

    def check() -> dict[str, object]:
        build.result()
        preload(candidate, small.problem.inputs)
        found = check_on_drawn_inputs(small.problem, candidate, candidate.load(), device)
        return {"checked": str(tiling), "error": found.error, "eager_error": found.eager_error, "fault": found.fault}

    return check


def main(out: Path, chosen: Sequence[Case]) -> None:
    device = resolve_device("cuda")
    card, lease = Card.of(device), Lease(device)
    with closing(Executor(device, card)) as executor, out.open("w") as file:

        def write(case: Case, find: Callable[[], dict[str, object]]) -> None:
            try:
                found = find()
            except Exception as error:
                found = {"failed": summarize(error)}
            print(
                json.dumps(asdict(case) | {"card": card.name, "software": software_versions()} | found),
                file=file,
                flush=True,
            )
            shown = {name: found[name] for name in ("kernel", "speedup", "fault", "failed") if name in found}
            print(*asdict(case).values(), shown, flush=True)

        def timed(entry: Entry) -> dict[str, object]:
            best, row = entry.measure(lease)
            checks.append((entry.case, start_check(entry.case, best, device, executor)))
            return row

        # The warmers use the card, so they end before any clock runs.
        with ProcessPoolExecutor(MOST_WARMERS, multiprocessing.get_context("spawn")) as warmers:
            for case in (each for each in chosen if each.group not in FUSED):
                warmers.submit(warm_baseline, case)
            entries = [Entry(case, device, executor) for case in chosen]
        wait([executor.warm])
        checks: list[tuple[Case, Callable[[], dict[str, object]]]] = []
        for entry in entries:
            write(entry.case, partial(timed, entry))
        for case, check in checks:
            with lease.hold():
                write(case, check)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the file for the rows, as JSON lines")
    parser.add_argument("groups", nargs="*", help=f"among {', '.join(GROUPS)}; all if none is given")
    parser.add_argument("--only", choices=("forward", "backward"))
    parser.add_argument("--quick", action="store_true", help="about one shape of each group")
    given = parser.parse_intermixed_args()
    if unknown := set(given.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}")
    wanted = (each for each in cases(given.quick) if given.only in (None, "backward" if each.backward else "forward"))
    main(given.out, [each for each in wanted if each.group in (given.groups or GROUPS)])

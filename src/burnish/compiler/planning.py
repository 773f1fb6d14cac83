"""From captured graphs to a plan: rewrites first, then kernels for what the rewritten graphs hold."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch.fx import Graph

from burnish.compiler.capture import CapturedGraph
from burnish.compiler.library import find_ops
from burnish.compiler.partition import Site, partition
from burnish.compiler.regions import Region
from burnish.compiler.rules import find_rewrites
from burnish.compiler.stitch import stitch
from burnish.core import inductor_api
from burnish.core.errors import summarize
from burnish.core.graphs import value
from burnish.core.nouns import Candidate, Outcome, Plan, Problem
from burnish.core.precision import Tf32
from burnish.core.progress import Progress
from burnish.search.tuner import Task, Tuner

_FLOPS_PER_BYTE = 200  # about where a card turns from moving bytes to multiplying; only for ordering regions
_MORE_EXACT = 0.5


@dataclass
class Entry:
    """A problem of the model, and what became of it."""

    problem: Problem
    count: int
    """Times that one call of the model computes it."""
    outcome: Outcome = field(default_factory=lambda: Outcome("tuning was interrupted"))
    dropped: str = ""
    """Why its winner is not in the result, if it has one."""

    @property
    def news(self) -> str:
        winner = self.outcome.winner
        speedup = winner and self.outcome.verdicts[winner.name].speedup
        news = f"{speedup.ratio:.2f}x with {winner.name}" if winner and speedup else self.outcome.reason
        return f"{self.problem.title}: {news}"

    @property
    def saved_ms(self) -> float:
        winner, baseline_ms = self.outcome.winner, self.outcome.baseline_ms
        if winner is None or baseline_ms is None:
            return 0
        return self.count * (baseline_ms - (self.outcome.verdicts[winner.name].ms or baseline_ms))


def plan_of(entries: Iterable[Entry], device: torch.device) -> Plan:
    """The winners that have not been dropped."""
    standing = (each for each in entries if not each.dropped)
    return Plan.of(((each.problem, each.outcome.winner) for each in standing if each.outcome.winner), device)


class Planner:
    """Its entries are complete at every moment, so an interrupt leaves the best plan so far."""

    def __init__(self, graphs: Sequence[CapturedGraph], tuner: Tuner, tf32: Tf32, progress: Progress) -> None:
        self.entries: dict[str, Entry] = {}
        self._graphs, self._tuner, self._tf32, self._progress = graphs, tuner, tf32, progress
        self._tasks: dict[str, Task] = {}

    @property
    def plan(self) -> Plan:
        return plan_of(self.entries.values(), self._tuner.device)

    def start(self) -> None:
        """Set the workers going, so that they warm up and compile while the baselines do."""
        rewrites = self._new_tasks(self._rewrites)
        self._tuner.start(rewrites or self._new_tasks(self._kernels(lambda site: site.regions[:1])))

    def run(self) -> None:
        self._tune(self._rewrites)
        self.fill_gaps()

    def fill_gaps(self) -> None:
        """Tune what has no entry yet. A dropped kernel makes room for a smaller region, a rewrite for the original."""
        self._tune(self._kernels(lambda site: site.regions[:1]))
        self._tune(self._kernels(self._second_choices))

    def promote_runner_up(self, key: str, fault: str) -> None:
        """After a fault of its winner, let an entry's other kernels compete."""
        entry, failed = self.entries[key], self.entries[key].outcome.winner
        assert failed
        verdicts = dict(entry.outcome.verdicts)
        verdicts[failed.name] = replace(verdicts[failed.name], accepted=False, reason=fault)
        right = {name for name, verdict in verdicts.items() if verdict.accepted}
        # Another rewrite would bring other regions, which are not tuned.
        others = [each for each in self._tasks[key].candidates if each.name in right and each.kind == "kernel"]
        # Those with about its error share its arithmetic, and most likely its fault.
        limit = _MORE_EXACT * (verdicts[failed.name].error or 0)
        more_exact = [each for each in others if (verdicts[each.name].error or 0) < limit]
        (outcome,) = self._tuner.tune([Task(entry.problem, more_exact or others)])
        if outcome.winner:
            entry.outcome, entry.dropped = replace(outcome, verdicts={**verdicts, **outcome.verdicts}), ""

    def drop_unplaced(self) -> None:
        """Once the plan is final: a winner may have yielded to a larger region everywhere, or lost its rewrite."""
        plan, placed = self.plan, set[str]()
        for captured in self._graphs:
            placed |= stitch(inductor_api.copy_module(captured.module).graph, plan, self._tf32)
        for key in plan.winners.keys() - placed:
            self.entries[key].dropped = "other regions took its place"

    def _second_choices(self, site: Site) -> Sequence[Region]:
        first = self.entries[site.regions[0].problem.key]
        is_served = first.outcome.winner and not first.dropped
        return () if is_served or first.outcome.at_floor or first.outcome.baseline_ms is None else site.regions[1:]

    def rewritten(self) -> Iterable[tuple[Graph, int]]:
        rewrites = Plan.of((each for each in self.plan.solved if each[1].kind == "rewrite"), self._tuner.device)
        for captured in self._graphs:
            graph = inductor_api.copy_module(captured.module).graph
            stitch(graph, rewrites, self._tf32)
            yield graph, captured.runs

    @cached_property
    def _rewrites(self) -> list["_Offer"]:
        return [
            _Offer(rewrite.region, runs, rewrite.candidates)
            for graph, runs in self.rewritten()
            for find in (find_ops, find_rewrites)
            for rewrite in find(graph, self._tf32)
        ]

    def _kernels(self, choose: Callable[[Site], Sequence[Region]]) -> list["_Offer"]:
        card, kept = self._tuner.card, self._tuner.kept

        def has_templates(site: Site) -> bool:
            return card.has_tensor_cores and value(site.regions[0].inputs[0]).is_cuda

        def propose(site: Site, region: Region) -> list[Candidate]:
            found = [kept[region.problem.key]] if region.problem.key in kept else []
            return found + (
                site.template.propose(region.nodes, region.problem.tf32, card) if has_templates(site) else []
            )

        return [
            _Offer(region, runs, partial(propose, site, region))
            for graph, runs in (self.rewritten() if card.has_tensor_cores or kept else ())
            for site in partition(graph, self._tf32)
            if has_templates(site) or site.regions[0].problem.key in kept
            for region in choose(site)
        ]

    def _new_tasks(self, offers: Sequence["_Offer"]) -> list[Task]:
        """A task for each problem that has no entry yet, those with the most work first."""
        counts = _counts(offers)
        fresh = {offer.region.problem.key: offer for offer in offers if offer.region.problem.key not in self.entries}
        for key, offer in fresh.items():
            if key not in self._tasks:
                self._tasks[key] = offer.task()

        def work(task: Task) -> int:
            return counts[task.problem.key] * max(task.problem.cost.flops, _FLOPS_PER_BYTE * task.problem.cost.nbytes)

        return sorted((self._tasks[key] for key in fresh), key=work, reverse=True)

    def _tune(self, offers: Sequence["_Offer"]) -> None:
        tasks, counts = self._new_tasks(offers), _counts(offers)
        entries = [Entry(task.problem, counts[task.problem.key]) for task in tasks]
        self.entries |= {entry.problem.key: entry for entry in entries}
        for entry, outcome in zip(entries, self._tuner.tune(tasks), strict=True):
            entry.outcome = outcome
            self._progress(entry.news)


@dataclass(frozen=True)
class _Offer:
    region: Region
    runs: int
    propose: Callable[[], list[Candidate]]

    def task(self) -> Task:
        """A template that fails on one region costs that region's gain and no more."""
        try:
            return Task(self.region.problem, self.propose())
        except Exception as error:
            return Task(self.region.problem, [], f"its candidates could not be written: {summarize(error)}")


def _counts(offers: Sequence[_Offer]) -> Counter[str]:
    return Counter(offer.region.problem.key for offer in offers for _ in range(offer.runs))

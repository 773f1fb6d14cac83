"""From graphs with symbolic sizes to ladders: each bucket's products are tuned at its largest call."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from burnish.codegen.matmul.propose import candidates_for_fewer_rows
from burnish.compiler.buckets.ladders import family_of
from burnish.compiler.buckets.rows import FlatGraph, RowRegion
from burnish.compiler.buckets.spans import Span
from burnish.compiler.capture import CapturedGraph
from burnish.compiler.planning import Entry, plan_of
from burnish.core import inductor_api
from burnish.core.device import Card
from burnish.core.errors import summarize
from burnish.core.nouns import Candidate, Plan
from burnish.core.precision import Tf32
from burnish.core.progress import Progress
from burnish.core.torch_sizes import Valuation
from burnish.search.tuner import Task, Tuner

_Site = tuple[list[RowRegion], int]
"""The choices for one place, and how often a call runs it."""


def propose(region: RowRegion, card: Card) -> list[Candidate]:
    return candidates_for_fewer_rows(region.flat.nodes, region.problem.tf32, card) if card.has_tensor_cores else []


class RangePlanner:
    """Its entries are complete at every moment, so an interrupt leaves the best plan so far."""

    def __init__(self, tuner: Tuner, tf32: Tf32, progress: Progress) -> None:
        self.entries: dict[str, Entry] = {}
        self._tuner, self._tf32, self._progress = tuner, tf32, progress
        self._sites: dict[Span, list[_Site]] = {}
        self._tasks: dict[str, Task] = {}

    def add(self, span: Span, graphs: Sequence[CapturedGraph]) -> None:
        """The graphs of a bucket's largest call. Buckets are tuned in the order of adding, and compiling starts now."""
        sites = self._sites[span] = []
        for captured in graphs:
            graph = inductor_api.copy_module(captured.module).graph
            fakes = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
            flat = FlatGraph(graph, Valuation(fakes, captured.inputs), self._tuner.device)
            sites += [(choices, captured.runs) for choices in flat.sites(self._tf32)]
        self._tuner.start(self._tasks_for(choices[0] for choices, _ in sites))

    def run(self) -> None:
        for sites in self._sites.values():
            self._tune([(choices[0], runs) for choices, runs in sites])
        for sites in self._sites.values():
            self._tune([(each, runs) for choices, runs in sites if self._lost(choices[0]) for each in choices[1:]])

    def plan(self, span: Span | None = None) -> Plan:
        """For a bucket, the whole ladder of each family that won there. So buckets with the same gains get one plan."""
        plan = plan_of(self.entries.values(), self._tuner.device)
        if not span:
            return plan
        families = {family_of(each.problem) for each in self.entries_of(span) if each.problem.key in plan.winners}
        return Plan.of((each for each in plan.solved if family_of(each[0]) in families), plan.device)

    def entries_of(self, span: Span) -> list[Entry]:
        """Copies, since a bucket may drop what another keeps."""
        keys = dict.fromkeys(each.problem.key for choices, _ in self._sites.get(span, ()) for each in choices)
        return [replace(self.entries[key]) for key in keys if key in self.entries]

    def _lost(self, region: RowRegion) -> bool:
        entry = self.entries.get(region.problem.key)
        return bool(entry and not entry.outcome.winner and not entry.outcome.at_floor and entry.outcome.baseline_ms)

    def _tasks_for(self, regions: Iterable[RowRegion]) -> list[Task]:
        """For those that have no entry yet, and candidates or an excuse worth reporting."""
        fresh = {region.problem.key: region for region in regions if region.problem.key not in self.entries}
        for key in fresh.keys() - self._tasks.keys():
            try:
                self._tasks[key] = Task(fresh[key].problem, propose(fresh[key], self._tuner.card), "")
            except Exception as error:
                self._tasks[key] = Task(
                    fresh[key].problem, [], f"its candidates could not be written: {summarize(error)}"
                )
        return [task for key in fresh if (task := self._tasks[key]).candidates or task.excuse]

    def _tune(self, offers: Sequence[tuple[RowRegion, int]]) -> None:
        counts = Counter(region.problem.key for region, runs in offers for _ in range(runs))
        tasks = self._tasks_for(region for region, _ in offers)
        tasks.sort(key=lambda task: -counts[task.problem.key] * task.problem.cost.flops)
        entries = [Entry(task.problem, counts[task.problem.key]) for task in tasks]
        self.entries |= {entry.problem.key: entry for entry in entries}
        for entry, outcome in zip(entries, self._tuner.tune(tasks), strict=True):
            entry.outcome = outcome
            self._progress(entry.news)

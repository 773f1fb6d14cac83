"""Plays rankings and search strategies against the exhaustive tables of the held-out shapes.

Regret is how much slower the best pick is than the table's best. A pick that spills or fails counts as a pick.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from functools import cache
from random import Random
from unittest import mock

from burnish.codegen.matmul import propose
from burnish.codegen.matmul.ranker import Model, ranking
from burnish.codegen.matmul.tiling import Tiling
from burnish.explore.moves import Strategy
from burnish.explore.strategies import STRATEGIES
from burnish.store.journal import Trial
from ranking.tables import Table

PICKS = propose.LEARNED_PICKS
TRIALS = (8, 16, 32)
SEEDS = 20


def regret(table: Table, picks: Iterable[Tiling]) -> float:
    """With no pick that runs, it is that of the slowest tiling."""
    times = table.times
    return min((times[each] for each in picks if each in times), default=max(times.values())) / min(times.values()) - 1


def order(table: Table, model: Model | None) -> list[Tiling]:
    return list(ranking(table.shape.matmul, list(table.results), table.card, model))


def compiled(table: Table, model: Model | None) -> list[Tiling]:
    """What `burnish optimize` would compile, which is a few of each family of kernels. No ranking picks handoffs."""
    region, named = table.shape.region, {str(tiling): tiling for tiling in table.results}
    with mock.patch.multiple(propose, shipped=lambda: model, handoffs=lambda *_: []):
        names = [each.name for each in propose.candidates(region.nodes, region.problem.tf32, table.card)]
    if unknown := set(names) - named.keys():
        raise SystemExit(f"The template has changed: {table.shape} has no time for {unknown.pop()}. Measure again.")
    return [named[name] for name in names]


@cache
def distance(one: Tiling, other: Tiling) -> float:
    """Doubling a size counts as much as another form or flag."""
    pairs = zip(astuple(one), astuple(other), strict=True)
    return sum(abs(math.log2(a / b)) if type(a) is int and a and b else a != b for a, b in pairs)


def searched(table: Table, strategy: Strategy, trials: int, random: Random) -> list[Tiling]:
    """A strategy's picks. An edit is the nearest untried tiling. A fresh one or a rewrite is drawn at random."""
    times, untried = table.times, random.sample(list(table.results), len(table.results))
    picks: list[Tiling] = []
    history: list[Trial] = []
    while untried and len(picks) < trials:
        request = strategy(history, random)
        near = [picks[parent.number] for parent in request.parents] if request.move != "rewrite" else []
        pick = min(untried, key=lambda tiling: sum(distance(tiling, parent) ** 2 for parent in near))
        untried.remove(pick)
        trial = Trial(
            number=len(picks),
            status="accepted" if pick in times else "rejected",
            speedup=1 / times[pick] if pick in times else None,
            source=str(pick),
            traits=f"{pick.form} {pick.swap} {pick.stream} {pick.splits > 1}",
            parent=request.parents[0].number if request.parents else None,
            **{name: getattr(request, name) for name in ("move", "niche", "guidance")},
        )
        picks.append(pick)
        history.append(trial)
    return picks


def report(tables: Sequence[Table], model: Model) -> Iterator[str]:
    """Lines of Markdown."""
    tables = [table for table in tables if table.is_held_out and table.is_exhaustive and table.times]
    if not tables:
        raise SystemExit("No held-out shape has an exhaustive table. Measure for longer.")
    yield f"Regret on {tables[0].card.name}, {tables[0].software}. The ranker was trained on {model.trained_on}."
    yield ""
    yield from rankings(tables, model)
    yield ""
    yield f"Mean regret over those shapes. For a strategy, the mean of {SEEDS} seeds and its standard error."
    yield ""
    yield from _strategies(tables, model)


def rankings(tables: Sequence[Table], model: Model) -> Iterator[str]:
    choosers: dict[str, Callable[[Table, Model | None], list[Tiling]]] = {
        "First": lambda table, model: order(table, model)[:1],
        f"First {PICKS}": lambda table, model: order(table, model)[:PICKS],
        "As compiled": compiled,
    }
    columns = {
        f"{title}, {name}": [regret(table, choose(table, each)) for table in tables]
        for title, choose in choosers.items()
        for name, each in (("estimate", None), ("ranker", model))
    }
    yield from _heading("Shape", "Tilings", "Best, µs", *columns)
    for table, *regrets in zip(tables, *columns.values(), strict=True):
        yield _row(table.shape, table.size, f"{min(table.times.values()):.1f}", *(f"{each:.1%}" for each in regrets))
    yield _row("Mean", "", "", *(f"{statistics.mean(each):.1%}" for each in columns.values()))


def _strategies(tables: Sequence[Table], model: Model) -> Iterator[str]:
    def mean(picks: Sequence[Sequence[Tiling]], trials: int) -> float:
        return statistics.mean(regret(table, each[:trials]) for table, each in zip(tables, picks, strict=True))

    yield from _heading("Search", *(f"{trials} trials" for trials in TRIALS))
    for name, strategy in STRATEGIES.items():
        runs = [
            [searched(table, strategy, max(TRIALS), Random(f"{seed} {table.shape}")) for table in tables]
            for seed in range(SEEDS)
        ]
        means = [[mean(picks, trials) for picks in runs] for trials in TRIALS]
        errors = [statistics.stdev(each) / math.sqrt(SEEDS) for each in means]
        yield _row(
            name, *(f"{statistics.mean(each):.1%} ± {error:.1%}" for each, error in zip(means, errors, strict=True))
        )
    for name, each in (("in the estimate's order", None), ("in the ranker's order", model)):
        orders = [order(table, each) for table in tables]
        yield _row(name, *(f"{mean(orders, trials):.1%}" for trials in TRIALS))


def _heading(*titles: str) -> list[str]:
    return [_row(*titles), _row(*["---"] * len(titles))]


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"

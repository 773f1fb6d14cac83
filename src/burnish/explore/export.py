"""Runs as data to train on, in which every label is the judge's, and what was learnt from them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from burnish.core.errors import BurnishError
from burnish.explore.history import answer_of
from burnish.explore.proposers.prompts import feedback
from burnish.explore.rewards import outruns, reward_of
from burnish.store.journal import Journal, Run, Trial
from burnish.store.memory import Memory

Row = dict[str, Any]


def rows(kind: str, wanted: Sequence[str] = ()) -> Iterator[Row]:
    """Of the runs with the `wanted` keys, or of all. Bad arguments raise at once, before the first row."""
    if kind not in (known := (*KINDS, *_LEARNT)):
        raise BurnishError(f"Unknown kind {kind!r}. Use one of {', '.join(known)}.")
    journal = Journal()
    runs = {run.key: run for run in journal.runs()}
    if unknown := [key for key in wanted if key not in runs]:
        raise BurnishError(f"{journal.path} has no run {unknown[0]}. `burnish search` prints a run's name.")
    if kind in _LEARNT:
        return (row for row in _LEARNT[kind](Memory()) if row["run"] in wanted or not wanted)
    return (
        {"run": key, "problem": run.problem, "prompt": run.reference, **row}
        | {"conditions": run.conditions, "method": run.method}
        for key, run in runs.items()
        if key in wanted or not wanted
        for row in KINDS[kind](journal, run, journal.trials(key))
    )


def _kernels(journal: Journal, run: Run, trials: Sequence[Trial]) -> Iterator[Row]:
    """Each source that was right whenever it was judged."""
    wrong = {trial.source for trial in trials if trial.status == "rejected"}
    for trial in {trial.source: trial for trial in trials if trial.score and trial.source not in wrong}.values():
        yield _candidate(journal, trial) | {"source": journal.text(trial.source)}


def _steps(journal: Journal, run: Run, trials: Sequence[Trial]) -> Iterator[Row]:
    """Each change that made a candidate right, or faster by more than the noise."""
    for trial in trials:
        parent = None if trial.parent is None else trials[trial.parent]
        if parent and _is_better(trial, parent):
            told = "\n".join(feedback(parent, journal.report(run.key, parent.number), counters=True))
            yield {"before": _candidate(journal, parent), "feedback": told, "after": _candidate(journal, trial)}


def _pairs(journal: Journal, run: Run, trials: Sequence[Trial]) -> Iterator[Row]:
    """Among the answers to one parent, or to none: the best against each that is clearly worse."""
    siblings: dict[int | None, list[Trial]] = defaultdict(list)
    for trial in trials:
        siblings[trial.parent].append(trial)
    for parent, group in siblings.items():
        chosen = max(group, key=lambda trial: trial.score)
        for other in (each for each in group if _is_better(chosen, each)):
            before = None if parent is None else _candidate(journal, trials[parent])
            yield {"before": before, "chosen": _candidate(journal, chosen), "rejected": _candidate(journal, other)}


def _is_better(trial: Trial, other: Trial) -> bool:
    is_wrong = other.status in ("rejected", "refused") and bool(other.source or other.answer)
    return bool(trial.score) and trial.source != other.source and (is_wrong or outruns(trial, other))


def _candidate(journal: Journal, trial: Trial) -> Row:
    facts = {name: getattr(trial, name) for name in ("status", "reason", "language", "idea", "speedup", "confirmed")}
    return {"trial": trial.number, "answer": answer_of(journal, trial), **facts, "reward": reward_of(trial)}


def _lessons(memory: Memory) -> Iterator[Row]:
    for each in memory.lessons():
        yield asdict(each.lesson) | {"seen": each.seen, "lift": each.lift, "samples": each.samples}


def _restrictions(memory: Memory) -> Iterator[Row]:
    return map(asdict, memory.restrictions())


_LEARNT = {"lessons": _lessons, "restrictions": _restrictions}
KINDS: dict[str, Callable[[Journal, Run, Sequence[Trial]], Iterator[Row]]] = {
    "kernels": _kernels,
    "steps": _steps,
    "pairs": _pairs,
}

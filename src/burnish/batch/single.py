"""Optimizes the reference of one problem."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from burnish import formats
from burnish.compiler.optimize import optimize, wants_max_autotune
from burnish.core.device import resolve_device
from burnish.core.errors import BurnishError
from burnish.core.progress import Progress
from burnish.formats.base import FileTask
from burnish.judge.settings import allowing_tf32, tf32_allowed
from burnish.report.explanation import Explanation, explain


@dataclass(frozen=True)
class Settings:
    device: str
    budget: float
    allow_tf32: bool
    baseline: str

    def __post_init__(self) -> None:
        wants_max_autotune(self.baseline)


def optimize_file(path: Path, settings: Settings, progress: bool, case: str | None = None) -> Explanation:
    """Of a problem with several sizes, this takes the one named `case`, or else the largest that is timed."""
    tasks = formats.tasks(path)
    task = choose(tasks, case)
    notes = [f"The case is {task.case}, one of {len(tasks)}. --case names another."] if len(tasks) > 1 else []
    for note in notes:
        Progress(progress)(note)
    model, inputs = task.load(resolve_device(settings.device))
    with allowing_tf32(settings.allow_tf32 or tf32_allowed()):
        explanation = explain(
            optimize(model, inputs, budget=settings.budget, baseline=settings.baseline, progress=progress)
        )
    summary = explanation._summary
    return replace(explanation, _summary=replace(summary, notes=[*summary.notes, *notes]))


def choose(tasks: Sequence[FileTask], case: str | None) -> FileTask:
    if case is None:
        return max(reversed(tasks), key=lambda task: (task.timed, task.size))
    if named := [task for task in tasks if task.case == case]:
        return named[0]
    cases = " ".join(task.case for task in tasks)
    fix = f"Name one of these: {cases}" if len(tasks) > 1 else "It has one size, so leave --case out."
    raise BurnishError(f"{tasks[0].path} has no case {case!r}. {fix}")

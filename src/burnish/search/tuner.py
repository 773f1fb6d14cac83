"""Finds each problem's winner within a time budget: compile, prune, check, time the few left, verify the best."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

import torch
import triton

from burnish.codegen.build import Binary, preload
from burnish.core import source
from burnish.core.device import Card, Ceilings
from burnish.core.nouns import Candidate, Outcome, Problem, Verdict
from burnish.judge import bench
from burnish.judge.ceilings import measure_ceilings
from burnish.judge.lease import Lease
from burnish.judge.timing import LEAST_GAIN, is_gain
from burnish.judge.workers import WorkerError, WorkerTimeoutError
from burnish.search.executor import Executor
from burnish.store.database import Store
from burnish.store.shelf import Shelf

Result = TypeVar("Result")

NEAR_FLOOR = 1.04
"""A baseline within this factor of its floor leaves nothing to win."""

_MOST_FINALISTS = 3
_USUAL_TASK_S = 1  # to judge a small region. A deep network has hundreds, and each takes ten times that to compile
_STEP_TIMEOUT_S = 30  # of a step on the device; a kernel that takes longer hangs
_SPENT = "the budget was spent"


@dataclass
class Task:
    problem: Problem
    candidates: Sequence[Candidate]
    excuse: str = "no kernel of Burnish's would do it differently"
    """Why there are no candidates, if there are none."""
    builds: dict[Candidate, Future[list[Binary]]] = field(default_factory=dict)

    @property
    def keys(self) -> tuple[str, str]:
        return self.problem.key, source.digest([candidate.key for candidate in self.candidates])


class _BudgetSpentError(Exception):
    pass


def software_versions() -> str:
    return f"torch {torch.__version__}, triton {triton.__version__}"


def machine_name(card: Card) -> str:
    """Everything that a measurement depends on."""
    return f"{card.name} x{card.processors}, {software_versions()}, protocol {bench.PROTOCOL}"


class Tuner:
    """The budget runs only inside `tune`, and not while another process has the device."""

    def __init__(self, lease: Lease, budget_s: float) -> None:
        self.device, self.card = lease.device, Card.of(lease.device)
        self.spent_s = 0.0
        self.tuned = 0
        """Problems that the store could not answer."""
        self._lease, self._budget_s = lease, budget_s
        self._store = Store(machine_name(self.card))
        self.known_ceilings = self._store.ceilings()
        self.kept = Shelf(machine_name(self.card)).kept()
        """Winners of earlier searches, by the key of their region."""
        self._executor: Executor | None = None
        self._deadline = 0.0

    def start(self, tasks: Sequence[Task]) -> None:
        """Begin compiling in the background, in the order given, as many as the budget could judge."""
        waiting = (task for task in tasks if task.builds or (task.candidates and not self._store.outcome(*task.keys)))
        for task in islice(waiting, math.ceil(max(self._budget_s - self.spent_s, 0) / _USUAL_TASK_S)):
            self._build(task)

    def tune(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        """The outcome of each task, from the store if it has one."""
        for index, task in enumerate(tasks):
            if not task.candidates:
                yield Outcome(task.excuse)
            elif (stored := self._store.outcome(*task.keys)) is not None:
                yield stored
            elif self.spent_s >= self._budget_s:
                yield Outcome(_SPENT)
            else:
                self._build(task)
                self.start(tasks[index + 1 :])
                yield self._timed(task)

    def close(self) -> None:
        if self._executor:
            self._executor.close()

    def _build(self, task: Task) -> None:
        if not task.builds:
            self._executor = self._executor or Executor(self._lease.device, self.card)
            kernels = [candidate for candidate in task.candidates if candidate.kind == "kernel"]
            task.builds = {kernel: self._executor.build(task.problem, kernel) for kernel in kernels}

    def _clock(self) -> float:
        return time.monotonic() - self._lease.waited_s

    def _timed(self, task: Task) -> Outcome:
        started = self._clock()
        self._deadline = started + self._budget_s - self.spent_s
        self.tuned += 1
        try:
            outcome, repeatable = self._tune(task)
        except _BudgetSpentError:
            return Outcome(_SPENT)
        except WorkerError as error:
            return Outcome(f"it could not be measured: {error}")
        finally:
            self.spent_s += self._clock() - started
            for build in task.builds.values():
                build.cancel()
        if repeatable:
            self._store.save_outcome(*task.keys, outcome)
        return outcome

    def _tune(self, task: Task) -> tuple[Outcome, bool]:
        """The outcome, and whether it is worth storing: a crash or a lack of memory or time may not happen again."""
        problem, device = task.problem, self._lease.device
        verdicts: dict[str, Verdict] = {}
        accidents: list[str] = []

        def attempt(candidate: Candidate, step: Callable[..., Result], *args: Any) -> Result | None:
            try:
                return step(*args)
            except WorkerError as error:
                accidents.append(candidate.name)
                verdicts[candidate.name] = Verdict(False, str(error))
                return None

        assert self._executor
        self._wait(self._executor.warm, self._deadline)
        self._judge(bench.prepare, problem, device, None, compiling=True)
        # Once something is built, the other builds may take half of the time left, so that some remains to judge.
        built: list[Candidate] = []
        patience = (self._clock() + self._deadline) / 2
        for candidate in task.candidates:
            try:
                objection = attempt(candidate, self._objection, task, candidate, patience if built else self._deadline)
            except _BudgetSpentError:
                if not built:
                    raise
                accidents.append(candidate.name)
                continue
            if objection:
                verdicts[candidate.name] = Verdict(False, objection)
            elif candidate.name not in verdicts:
                built.append(candidate)

        with self._lease.hold():
            try:
                floor_ms = problem.cost.floor_ms(self.card, self._ceilings(), problem.may_round)
                (baseline_ms,) = self._judge(bench.screen, problem, device, [None])
                outcome = Outcome("no candidate was faster than Inductor's code", None, verdicts, baseline_ms, floor_ms)
                # A rewrite changes the work itself, so the floor of the original says nothing about it.
                if task.builds and baseline_ms <= NEAR_FLOOR * floor_ms:
                    return replace(outcome, reason="Inductor's code is at the floor already", at_floor=True), True
                for candidate in built:
                    if verdict := attempt(candidate, self._judge, bench.check, problem, device, candidate):
                        verdicts[candidate.name] = verdict
                right = [candidate for candidate in built if verdicts[candidate.name].accepted]
                if not right:
                    return replace(outcome, reason="every candidate was rejected"), not accidents
                baseline_ms, *times = self._judge(bench.screen, problem, device, [None, *right])
                for candidate, ms in zip(right, times, strict=True):
                    verdicts[candidate.name] = replace(verdicts[candidate.name], ms=ms)
                ranked = sorted(zip(times, right, strict=True), key=lambda pair: pair[0])
                for candidate in [each for ms, each in ranked if ms * LEAST_GAIN < baseline_ms][:_MOST_FINALISTS]:
                    if verdict := attempt(candidate, self._judge, bench.decide, problem, device, candidate):
                        verdicts[candidate.name] = verdict
                        if is_gain(verdict.speedup):
                            return replace(outcome, reason="", winner=candidate), not accidents
                        outcome = replace(outcome, reason="the faster candidates were wrong, or within the noise")
                return outcome, not accidents
            finally:
                with suppress(WorkerError):
                    self._executor.judge(bench.clear, timeout=_STEP_TIMEOUT_S)

    def _objection(self, task: Task, candidate: Candidate, deadline: float) -> str | None:
        """Wait until the candidate is compiled, and say why it should not reach the device."""
        if candidate not in task.builds:
            self._judge(bench.prepare, task.problem, self._lease.device, candidate, compiling=True)
            return None
        binaries = self._wait(task.builds[candidate], deadline)
        objection = next(filter(None, (binary.objection(self.card) for binary in binaries)), None)
        if not objection:
            self._judge(preload, candidate, task.problem.inputs, compiling=True)
        return objection

    def _ceilings(self) -> Ceilings:
        if self.known_ceilings is None:
            self.known_ceilings = self._judge(measure_ceilings, self._lease.device)
            self._store.save_ceilings(self.known_ceilings)
        return self.known_ceilings

    def _wait(self, future: Future[Result], deadline: float) -> Result:
        try:
            return future.result(max(deadline - self._clock(), 0))
        except TimeoutError:
            raise _BudgetSpentError from None

    def _judge(self, step: Callable[..., Result], *args: Any, compiling: bool = False) -> Result:
        assert self._executor
        left_s = self._deadline - self._clock()
        limit_s = left_s if compiling or not self.card.arch else min(left_s, _STEP_TIMEOUT_S)
        try:
            return self._executor.judge(step, *args, timeout=limit_s)
        except WorkerTimeoutError:
            if limit_s < left_s:
                raise
            raise _BudgetSpentError from None

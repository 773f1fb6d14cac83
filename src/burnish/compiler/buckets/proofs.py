"""Checks of a ladder's kernels at numbers of rows that they were not tuned for."""

from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

import torch
from torch.fx import GraphModule

from burnish.codegen.build import preload
from burnish.compiler.buckets.ladders import at_rows, inputs_with_rows, ladders_of, rows_of
from burnish.compiler.buckets.rows import stitch_rows
from burnish.compiler.capture import CapturedGraph
from burnish.compiler.kernel_ops import placed
from burnish.core import inductor_api
from burnish.core.errors import summarize
from burnish.core.nouns import Candidate, Plan, Problem
from burnish.core.precision import Tf32
from burnish.judge.checks import Trial, check_on_drawn_inputs
from burnish.judge.lease import Lease
from burnish.judge.settings import permitting
from burnish.judge.workers import Worker, WorkerError
from burnish.search.executor import shared_zygote

_DISTRIBUTIONS = ("normal", "uneven elements", "NaN")  # the last makes a float32 kernel repair a row
_TIMEOUT_S = 120  # for one kernel, with the start of a worker


def fault_at_fewer_rows(problem: Problem, kernel: Candidate, device: torch.device | str) -> str | None:
    """The problem's rows go to the kernel in pieces: one row, two, an odd number, and the rest.

    They are judged together, since eager computes a few rows with other, more exact kernels than it does many.
    """
    most, varying, run = rows_of(problem), inputs_with_rows(problem), kernel.load()
    cuts = sorted({0, most, *(cut for cut in (1, 3, 3 + (most // 3 | 1)) if cut < most)})

    def piece(inputs: Sequence[torch.Tensor], start: int, stop: int) -> Sequence[torch.Tensor]:
        own = (each[start:stop] if index in varying else each for index, each in enumerate(inputs))
        return run(*map(placed, own, at_rows(problem, stop - start).inputs))

    def in_pieces(*inputs: torch.Tensor) -> list[torch.Tensor]:
        results = [piece(inputs, start, stop) for start, stop in pairwise(cuts)]
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    with permitting(problem.tf32):
        fault = check_on_drawn_inputs(problem, kernel, in_pieces, torch.device(device), _DISTRIBUTIONS).fault
    return fault and f"in calls of {', '.join(str(stop - start) for start, stop in pairwise(cuts))} rows, {fault}"


def faults_at_fewer_rows(plan: Plan, lease: Lease) -> dict[str, str]:
    """By the key of each winner that has one. A worker runs them, since a wrong mask may end its process."""
    faults = {}
    with closing(Worker(shared_zygote())) as worker:
        for key, kernel in plan.winners.items():
            try:
                with lease.hold():
                    fault = worker.call(_in_worker, plan.problems[key], kernel, lease.device, timeout=_TIMEOUT_S)
            except WorkerError as error:
                fault = f"with fewer rows, {error}"
            if fault:
                faults[key] = fault
    return faults


def _in_worker(problem: Problem, kernel: Candidate, device: torch.device) -> str | None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        preload(kernel, problem.inputs)
    return fault_at_fewer_rows(problem, kernel, device)


def audit_rows(graphs: Sequence[CapturedGraph], plan: Plan, tf32: Tf32) -> dict[str, str]:
    """The fault of each winner that fails on the activations of one call, by its problem's key."""
    faults: dict[str, str] = {}
    for captured in graphs:
        module = inductor_api.copy_module(captured.module)
        if stitch_rows(module.graph, plan, tf32):
            # The graph has autocast's casts in it already.
            with torch.autocast(plan.device.type if plan.device else "cpu", enabled=False):
                _Auditor(module, plan, faults).run(*captured.inputs)
    return faults


class _Auditor(torch.fx.Interpreter):
    """Goes on with the reference's results, so that one kernel's fault is not blamed on the next."""

    def __init__(self, module: GraphModule, plan: Plan, faults: dict[str, str]) -> None:
        super().__init__(module)
        self._ladders, self._faults = {ladder.op(): ladder for ladder in ladders_of(plan).values()}, faults

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if (ladder := self._ladders.get(target)) is None:
            return super().call_function(target, args, kwargs)
        rows = args[inputs_with_rows(ladder.problems[0])[0]].shape[0]
        problem = at_rows(ladder.problems[0], rows)
        if (rung := ladder.rung(rows)) is not None:
            try:
                trial = Trial(problem, list(map(placed, args, problem.inputs)))
                fault = trial.check(ladder.kernels[rung].load(), exact_layout=True).fault
            except Exception as error:
                fault = f"it raised {summarize(error)}"
            if fault:
                self._faults.setdefault(
                    ladder.problems[rung].key, f"on the model's activations of {rows} rows, {fault}"
                )
        return [each.contiguous() for each in problem.load()(*args)]

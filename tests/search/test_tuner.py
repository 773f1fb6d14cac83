"""The tuner, with candidates that win, lie, crash and hang."""

import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from burnish.core.device import resolve_device
from burnish.core.nouns import Candidate, Outcome
from burnish.judge.lease import Lease
from burnish.search import tuner
from burnish.search.tuner import Task, Tuner
from burnish.store.database import Store

from support.graphs import matmul_region, meta


@pytest.fixture
def problem(home, monkeypatch):
    """A large product of which only a corner is kept, so that a candidate can be many times faster."""
    monkeypatch.setattr(tuner, "NEAR_FLOOR", 0)
    whole = matmul_region(torch.mm, meta(2048, 1024), meta(1024, 1024)).problem
    corner = matmul_region(torch.mm, meta(16, 1024), meta(1024, 1024)).problem
    source = "def forward(a, b):\n    return ((a @ b)[:16].clone(),)\n"
    return type(whole)(source, whole.inputs, corner.outputs, whole.tf32, whole.cost, "corner")


def candidate(name, statement="pass"):
    """The statement runs only on real tensors, not while the candidate is built."""
    lines = ["import os, time, torch", "def forward(a, b):", "    out = a[:16] @ b", "    if not a.is_meta:"]
    return Candidate(name, "kernel", "\n".join([*lines, f"        {statement}", "    return (out,)\n"]))


def tune(problem, candidates, device="cpu", budget=300):
    with closing(Tuner(Lease(resolve_device(device)), budget)) as one:
        (outcome,) = one.tune([Task(problem, candidates)])
    return outcome, one


def test_accidents_are_rejections_and_the_rest_goes_on(problem, device):
    reasons = {
        candidate("wrong", "out *= 1.001"): "relative error",
        candidate("segfault", "os.kill(os.getpid(), 11)"): "killed by SIGSEGV",
        candidate("memory", "a.new_empty(2**46)"): "allocate",
        Candidate("syntax", "kernel", "def forward(:"): "SyntaxError",
    }
    outcome, _ = tune(problem, [*reasons, candidate("right")], device)
    for each, reason in reasons.items():
        assert not outcome.verdicts[each.name].accepted and reason in outcome.verdicts[each.name].reason
    assert outcome.winner.name == "right" and outcome.verdicts["right"].speedup.low > 1


def test_the_fastest_is_passed_over_if_another_distribution_exposes_it(problem):
    """The baseline and the two candidates differ by many of the time slices that a busy machine may take from any."""
    problem = replace(problem, inputs=matmul_region(torch.mm, meta(8192, 1024), meta(1024, 1024)).problem.inputs)
    candidates = [candidate("hides NaN", "out.nan_to_num_()"), candidate("right", "time.sleep(0.03)")]
    outcome, _ = tune(problem, candidates)
    assert outcome.winner.name == "right" and "on NaN inputs" in outcome.verdicts["hides NaN"].reason
    again, one = tune(problem, candidates)
    assert (again, one.tuned) == (outcome, 0)


def test_a_hang_ends_with_the_budget_and_is_not_stored(problem):
    started = time.monotonic()
    outcome, one = tune(problem, [candidate("hangs", "time.sleep(3600)")], budget=8)
    assert outcome.reason == "the budget was spent" and time.monotonic() - started < 60
    assert one.spent_s == pytest.approx(8, abs=2)
    assert tune(problem, [candidate("hangs", "time.sleep(3600)")], budget=1)[1].tuned == 1


def test_a_baseline_at_the_floor_is_not_challenged(problem, monkeypatch):
    monkeypatch.setattr(tuner, "NEAR_FLOOR", 1e6)
    outcome, _ = tune(problem, [candidate("right")])
    assert outcome.at_floor and outcome.winner is None and not outcome.verdicts


def test_no_more_is_compiled_ahead_than_the_budget_could_judge(problem):
    tasks = [Task(problem, [candidate(f"number {number}", str(number))]) for number in range(5)]
    with closing(Tuner(Lease(torch.device("cpu")), 2.5)) as one:
        one.start(tasks)
    assert [bool(task.builds) for task in tasks] == [True, True, True, False, False]


def test_what_was_not_compiled_ahead_is_compiled_in_its_turn(problem, monkeypatch):
    monkeypatch.setattr(tuner, "_USUAL_TASK_S", 1000)
    tasks = [Task(problem, [candidate(f"number {number}", str(number))]) for number in range(2)]
    with closing(Tuner(Lease(torch.device("cpu")), 300)) as one:
        assert [outcome.winner.name for outcome in one.tune(tasks)] == ["number 0", "number 1"]
    assert all(task.builds for task in tasks)


def test_another_process_may_store_an_outcome_between_two_looks(problem, monkeypatch):
    answers = iter([None])
    monkeypatch.setattr(Store, "outcome", lambda *_: next(answers, Outcome("another's")))
    assert tune(problem, [candidate("right")])[0].winner.name == "right"

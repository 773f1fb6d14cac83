"""Plans whose "kernels" are the regions' own PyTorch code, so that stitching can be tested on any device."""

from contextlib import contextmanager

import pytest

from burnish.compiler.buckets.ladders import rows_of
from burnish.compiler.capture import capture
from burnish.compiler.partition import partition
from burnish.compiler.stitch import stitch
from burnish.core.inductor_api import copy_module
from burnish.core.nouns import Candidate, Outcome, Plan, Verdict
from burnish.core.precision import Tf32
from burnish.judge.lease import Lease
from burnish.judge.workload import Workload
from burnish.search.tuner import Tuner


def edited(problem, statement="pass", name="edited", kind="kernel"):
    """The reference, with a statement that may change its list of `results`."""
    body = f"def forward(*inputs):\n    results = list(reference(*inputs))\n    {statement}\n    return results\n"
    return Candidate(name, kind, problem.source.replace("def forward", "def reference") + body)


def captured_plan(workload, statement="pass"):
    graphs = capture(workload, Lease(workload.device)).graphs
    problems = []
    for captured in graphs:
        graph = copy_module(captured.module).graph
        stitch(graph, Plan(), Tf32.NONE)
        problems += [site.regions[0].problem for site in partition(graph, Tf32.NONE)]
    return graphs, Plan.of((problem, edited(problem, statement)) for problem in problems)


@contextmanager
def staged(statement="pass", least_rows=0):
    """Inside, each region with varying rows has such a winner, and times are made up.

    The plan takes half of torch.compile's time, or twice if the first argument has too few rows. Eager is the slowest.
    """

    def propose(region, card):
        return [edited(region.problem, f"assert len(results[0]) <= {rows_of(region.problem)}; {statement}")]

    def tune(self, tasks):
        return (Outcome("", task.candidates[0], {task.candidates[0].name: Verdict(True, ms=1)}, 2) for task in tasks)

    def race(self, models, *_, **__):
        ours = 4 if least_rows and self.call[0][0].shape[:-1].numel() < least_rows else 1
        return {name: [3 if name == "eager" else ours if "burnish" in name else 2] * 9 for name in models}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("burnish.compiler.buckets.planning.propose", propose)
        patch.setattr(Tuner, "start", lambda *_: None)
        patch.setattr(Tuner, "tune", tune)
        patch.setattr(Workload, "race", race)
        yield

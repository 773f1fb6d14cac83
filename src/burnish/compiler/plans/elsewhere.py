"""A plan on another card or version than it was made for: the judge hears each winner again."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import torch

from burnish.compiler.buckets.proofs import faults_at_fewer_rows
from burnish.compiler.permissions import NONE, STRICT
from burnish.compiler.recipe import Machine, Recipe
from burnish.compiler.summary import Summary
from burnish.core.nouns import Outcome, Plan
from burnish.judge.lease import Lease
from burnish.search.tuner import Task, Tuner

_SECONDS_A_REGION = 120  # to compile one kernel and Inductor's code, and to check and time them


def verified_for(recipe: Recipe, device: torch.device) -> Recipe:
    """With only the winners that are right here, and faster than Inductor. The last note says what happened."""
    here, plan = Machine.of(device), recipe.plan or Plan()
    moved = f"The plan was made on {recipe.machine}, where its figures were measured. This is {here}."
    if here.device_type != recipe.machine.device_type:
        reasons = dict.fromkeys(plan.problems, "the plan is for another kind of device")
        summary = _revised(recipe.summary, reasons, True, f"{moved} It falls back to torch.compile.")
        summary = replace(summary, precision=STRICT, frozen=False)
        return replace(recipe, plan=Plan(), cuda_graphs=False, max_autotune=False, permissions=NONE, summary=summary)
    if not plan.winners:
        note = f"{moved} It has no regions to verify, and runs as {recipe.summary.runs_as}."
        return replace(recipe, summary=_revised(recipe.summary, {}, False, note))

    tasks = [Task(problem, [winner]) for problem, winner in plan.solved]
    with closing(Tuner(Lease(device), _SECONDS_A_REGION * len(tasks))) as tuner:
        outcomes = dict(zip(plan.winners, tuner.tune(tasks), strict=True))
    reasons = {key: _reason(outcome) for key, outcome in outcomes.items() if not outcome.winner}
    if recipe.span:
        reasons |= faults_at_fewer_rows(plan.without(*reasons), Lease(device))
    note = f"{moved} Its regions were verified again, and {len(tasks) - len(reasons)} of {len(tasks)} are kept."
    note += "".join(f" {plan.problems[key].title} falls back to Inductor: {why}." for key, why in reasons.items())
    plan = plan.without(*reasons)
    return replace(recipe, plan=plan, summary=_revised(recipe.summary, reasons, not plan.winners, note))


def _reason(outcome: Outcome) -> str:
    return next((verdict.reason for verdict in outcome.verdicts.values() if not verdict.accepted), outcome.reason)


def _revised(summary: Summary, reasons: Mapping[str, str], fell_back: bool, note: str) -> Summary:
    regions = [
        replace(region, used=False, reason=reasons[region.key]) if region.key in reasons else region
        for region in summary.regions
    ]
    summary = replace(summary, regions=regions, notes=[*summary.notes, note])
    if not fell_back:
        return summary
    baseline = replace(summary.baseline, name="torch.compile", ms=None)
    untimed = replace(summary, speedup=1.0, interval=None, ms=None, peak_bytes=None, kernel_share=0.0)
    return replace(untimed, status="kept-baseline", runs_as=baseline.name, baseline=baseline)

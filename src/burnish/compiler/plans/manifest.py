"""A recipe as JSON and source files, and back. This is a stored format: see `folder.VERSION`."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from burnish.compiler.permissions import Permissions
from burnish.compiler.recipe import Machine, Recipe
from burnish.compiler.summary import RegionSummary, SideSummary, Summary
from burnish.core.cost import Cost
from burnish.core.nouns import Candidate, Plan, Problem, Verdict
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec
from burnish.core.version import __version__

Fields = dict[str, Any]


def encode(recipe: Recipe) -> tuple[Fields, dict[str, str]]:
    """The manifest's fields, and the text of the other files by name."""
    files, regions, sources = dict[str, str](), [], {}
    plan = recipe.plan or Plan()
    for key, winner in plan.winners.items():
        problem = plan.problems[key]
        reference, sources[key] = f"references/{key}.py", f"{winner.kind}s/{key}.py"
        files |= {reference: problem.source, sources[key]: winner.source}
        chosen = {"name": winner.name, "kind": winner.kind, "source": sources[key]}
        regions.append({**encode_problem(problem), "reference": reference, "winner": chosen})
    placed = [replace(region, source=sources.get(region.key)) for region in recipe.summary.regions]
    modes = {"cuda_graphs": recipe.cuda_graphs, "max_autotune": recipe.max_autotune}
    return {
        "burnish": __version__,
        "machine": asdict(recipe.machine),
        "runs": {"compiled": recipe.plan is not None, **modes},
        "permissions": asdict(recipe.permissions),
        "regions": regions,
        "call": recipe.signature,
        "graphs": recipe.graphs,
        "report": asdict(replace(recipe.summary, regions=placed)),
        "model": recipe.outline,
    }, files


def decode(fields: Fields, files: Mapping[str, str], folder: Path) -> Recipe:
    problems, winners = {}, {}
    for region in fields["regions"]:
        problem, winner = decode_problem(region, files[region["reference"]]), region["winner"]
        problems[problem.key] = problem
        winners[problem.key] = Candidate(winner["name"], winner["kind"], files[winner["source"]])
    return Recipe(
        plan=Plan(winners, None, problems) if fields["runs"]["compiled"] else None,
        cuda_graphs=fields["runs"]["cuda_graphs"],
        max_autotune=fields["runs"]["max_autotune"],
        permissions=Permissions(**fields["permissions"]),
        signature=fields["call"],
        outline=fields["model"],
        graphs=tuple(fields["graphs"]),
        machine=Machine(**fields["machine"]),
        summary=_summary(fields["report"], folder),
    )


def encode_problem(problem: Problem) -> Fields:
    return {
        "title": problem.title,
        "inputs": list(map(_with_dtype_named, problem.inputs)),
        "outputs": list(map(_with_dtype_named, problem.outputs)),
        "tf32": [flag.name for flag in problem.tf32],
        "cost": _with_dtype_named(problem.cost),
        "finite_inputs": problem.finite_inputs,
    }


def decode_problem(fields: Fields, source: str) -> Problem:
    return Problem(
        source,
        tuple(map(_spec, fields["inputs"])),
        tuple(map(_spec, fields["outputs"])),
        Tf32(sum(Tf32[name].value for name in fields["tf32"])),
        Cost(fields["cost"]["nbytes"], fields["cost"]["flops"], getattr(torch, fields["cost"]["dtype"])),
        fields["title"],
        tuple(fields["finite_inputs"]),
    )


def _with_dtype_named(record: TensorSpec | Cost) -> Fields:
    return vars(record) | {"dtype": str(record.dtype).removeprefix("torch.")}


def _spec(fields: Fields) -> TensorSpec:
    shape, strides = tuple(fields["shape"]), tuple(fields["strides"])
    return TensorSpec(shape, strides, getattr(torch, fields["dtype"]), fields["misalignment"])


def _summary(fields: Fields, folder: Path) -> Summary:
    nested: Fields = {
        "interval": fields["interval"] and tuple(fields["interval"]),
        "baseline": SideSummary(**fields["baseline"]),
        "sides": [SideSummary(**side) for side in fields["sides"]],
        "regions": [_region(region, folder) for region in fields["regions"]],
    }
    return Summary(**fields | nested)


def _region(fields: Fields, folder: Path) -> RegionSummary:
    candidates = {name: Verdict.from_json(verdict) for name, verdict in fields["candidates"].items()}
    nested: Fields = {"candidates": candidates, "source": fields["source"] and str(folder / fields["source"])}
    return RegionSummary(**fields | nested)

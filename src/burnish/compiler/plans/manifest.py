"""Recipes as JSON and source files, and back. This is a stored format: see `folder.VERSION`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from burnish.compiler.buckets.spans import Axis, Dimension, Reading, Span
from burnish.compiler.permissions import Permissions
from burnish.compiler.plans.folder import VERSION
from burnish.compiler.recipe import Machine, Recipe
from burnish.compiler.summary import Summary
from burnish.core.cost import Cost
from burnish.core.nouns import Candidate, Plan, Problem
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec
from burnish.core.version import __version__

Fields = dict[str, Any]


def encode(recipes: Sequence[Recipe]) -> tuple[Fields, dict[str, str]]:
    """The manifest's fields, and the text of the other files by name.

    One recipe for one shape stands at the top, as in version 1. Any others are listed as `buckets`.
    """
    if len(recipes) == 1 and recipes[0].span is None:
        fields, files = _encode(recipes[0], {})
        return {"version": VERSION, **fields}, files
    buckets, files = [], {}
    for recipe in recipes:
        fields, files = _encode(recipe, files)
        del fields["model"]
        readings = list(map(asdict, recipe.readings))
        buckets.append({"span": recipe.span and asdict(recipe.span), "readings": readings, **fields})
    return {"version": VERSION, "buckets": buckets, "model": recipes[0].outline}, files


def decode(fields: Fields, files: Mapping[str, str], folder: Path) -> list[Recipe]:
    if "buckets" not in fields:
        return [_decode(fields, files, folder)]
    if not fields["buckets"]:
        raise ValueError("it has no buckets")
    return [
        replace(
            _decode(bucket | {"model": fields["model"]}, files, folder),
            span=bucket["span"] and _span(bucket["span"]),
            readings=tuple(Reading(**each) for each in bucket["readings"]),
        )
        for bucket in fields["buckets"]
    ]


def _encode(recipe: Recipe, earlier_files: Mapping[str, str]) -> tuple[Fields, dict[str, str]]:
    files, regions, sources = dict(earlier_files), [], {}
    for problem, winner in (recipe.plan or Plan()).solved:
        key = problem.key
        reference, sources[key] = f"references/{key}.py", f"{winner.kind}s/{key}.py"
        if files.get(sources[key], winner.source) != winner.source:  # another shape has another winner for it
            sources[key] = f"{winner.kind}s/{key}_{winner.key}.py"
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
        **({"cache": recipe.cache} if recipe.cache else {}),
        "graphs": recipe.graphs,
        "report": asdict(replace(recipe.summary, regions=placed)),
        "model": recipe.outline,
    }, files


def _decode(fields: Fields, files: Mapping[str, str], folder: Path) -> Recipe:
    solved = []
    for region in fields["regions"]:
        problem, winner = decode_problem(region, files[region["reference"]]), region["winner"]
        solved.append((problem, Candidate(winner["name"], winner["kind"], files[winner["source"]])))
    return Recipe(
        plan=Plan.of(solved) if fields["runs"]["compiled"] else None,
        cuda_graphs=fields["runs"]["cuda_graphs"],
        max_autotune=fields["runs"]["max_autotune"],
        permissions=Permissions(**fields["permissions"]),
        signature=fields["call"],
        outline=fields["model"],
        graphs=tuple(fields["graphs"]),
        machine=Machine(**fields["machine"]),
        summary=_summary(fields["report"], folder),
        cache=tuple(fields["cache"]) if "cache" in fields else None,
    )


def encode_problem(problem: Problem) -> Fields:
    return {
        "title": problem.title,
        "inputs": list(map(_with_dtype_named, problem.inputs)),
        "outputs": list(map(_with_dtype_named, problem.outputs)),
        "tf32": [flag.name for flag in problem.tf32],
        "cost": _with_dtype_named(problem.cost),
        "finite_inputs": problem.finite_inputs,
        "damped_inputs": problem.damped_inputs,
        "index_bounds": problem.index_bounds,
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
        tuple(fields.get("damped_inputs", ())),
        tuple((place, bound) for place, bound in fields.get("index_bounds", ())),
    )


def _with_dtype_named(record: TensorSpec | Cost) -> Fields:
    return vars(record) | {"dtype": str(record.dtype).removeprefix("torch.")}


def _spec(fields: Fields) -> TensorSpec:
    shape, strides = tuple(fields["shape"]), tuple(fields["strides"])
    return TensorSpec(shape, strides, getattr(torch, fields["dtype"]), fields["misalignment"])


def _span(fields: Fields) -> Span:
    dimensions = tuple(
        Dimension(**each | {"axes": tuple(Axis(*axis) for axis in each["axes"])}) for each in fields["dimensions"]
    )
    return Span(dimensions, fields["least"], fields["most"])


def _summary(fields: Fields, folder: Path) -> Summary:
    summary = Summary.from_json(fields)
    regions = [replace(each, source=each.source and str(folder / each.source)) for each in summary.regions]
    return replace(summary, regions=regions)

"""`burnish.load`."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch.fx import Graph

from burnish.codegen.build import call_on_meta, preloading_in_parallel
from burnish.compiler.buckets.routes import route_for
from burnish.compiler.buckets.variants import RangeVariants
from burnish.compiler.dropin import unwrap
from burnish.compiler.identity import outline_of
from burnish.compiler.optimize import AnyModel, check_model
from burnish.compiler.plans import folder, manifest
from burnish.compiler.plans.elsewhere import verified_for
from burnish.compiler.plans.saving import as_path
from burnish.compiler.recipe import Machine, Recipe
from burnish.compiler.runtime import Runtime
from burnish.compiler.stitch import stitch
from burnish.compiler.variants import Variant
from burnish.core import inductor_api
from burnish.core.errors import BurnishError, summarize
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.core.task import Model
from burnish.judge.workload import device_of


def load(path: str | os.PathLike[str], model: AnyModel) -> AnyModel:
    """Return a drop-in for `model` that runs as the plan in the folder `path` says. It searches nothing.

    A plan is code: load only one that you trust. `model` is the one that was optimized, with any weights, on the
    device where it is to run. On another card or version of PyTorch each region is verified again, and a warning says
    which were kept.

    Raises:
        BurnishError: The plan is damaged, is from a later Burnish, or is for another model.
    """
    path = as_path(path)
    check_model(model)
    plain, saved = unwrap(model), read_recipes(path)
    _check_fit(path, saved[0].outline, outline_of(plain))
    device = _device_for(plain, saved[0].machine)
    ranged, routes, notes = RangeVariants(), [], []
    for stored in saved:
        recipe = replace(stored, plan=stored.plan and replace(stored.plan, device=device))
        if Machine.of(device) != stored.machine:
            recipe = verified_for(recipe, device)
            notes.append(recipe.summary.notes[-1])
        routes.append(route_for(recipe, ranged.for_recipe(plain, recipe) if recipe.span else _Loaded(plain, recipe)))
    for note in dict.fromkeys(notes):
        warnings.warn(note, stacklevel=2)
    if device.type == "cuda":
        _compile_kernels([route.recipe.plan for route in routes if route.recipe.plan], device)
    closure: list[torch.Tensor] | None = [] if isinstance(plain, torch.nn.Module) else None
    return cast(AnyModel, Runtime(plain, routes, closure, saved).standing_for(plain))


def _compile_kernels(plans: Sequence[Plan], device: torch.device) -> None:
    """All at once, where the first call would take them one after another."""
    with torch.cuda.device(device), preloading_in_parallel():
        for problem, winner in (each for plan in plans for each in plan.solved):
            if winner.kind == "kernel":
                call_on_meta(winner, problem.inputs)


class _Loaded(Variant):
    """It says so if the model's graphs are not those that were confirmed. Any region found in them is still right."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        modes = {"cuda_graphs": recipe.cuda_graphs, "max_autotune": recipe.max_autotune}
        super().__init__(model, recipe.plan, permissions=recipe.permissions, **modes)
        self._confirmed = recipe.graphs

    def _edit(self, plan: Plan, tf32: Tf32) -> tuple[Callable[[Graph], object], str | None]:
        if self.graph_keys[-1] in self._confirmed:
            return super()._edit(plan, tf32)

        def edit(graph: Graph) -> None:
            is_joint, found = inductor_api.is_joint(graph), stitch(graph, plan, tf32)
            if is_joint:  # its halves follow
                return
            self.notes.append(
                f"A graph of this model is not one that the plan was confirmed on, and has {len(found)} of its "
                f"{len(plan.winners)} regions. The code, its mode or a setting differs. The rest runs as torch.compile."
            )
            warnings.warn(self.notes[-1], stacklevel=1)

        return edit, None  # without a key, so that no cache skips the count


def read_recipes(path: Path) -> list[Recipe]:
    fields, files = folder.read(path)
    try:
        return manifest.decode(fields, files, path)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise folder.damaged(path, f"its manifest makes no sense ({summarize(error)})") from None


def _check_fit(path: Path, wanted: Mapping[str, str], given: Mapping[str, str]) -> None:
    if differing := [name for name in {**wanted, **given} if wanted.get(name) != given.get(name)]:
        name = differing[0]
        here, there = (outline.get(name, "missing") for outline in (given, wanted))
        more = f", and {len(differing) - 1} more parts differ" * (len(differing) > 1)
        raise BurnishError(
            f"The plan {path} is for another model: {name or 'the model'} is {here} here and {there} in the plan{more}."
            " Pass the model that was optimized, in the same dtype, or optimize this one."
        )


def _device_for(model: Model, saved: Machine) -> torch.device:
    """That of the weights. Without any, the plan's kind if there is one."""
    owner = getattr(model, "__self__", model)
    tensors: Sequence[torch.Tensor] = (
        [*owner.parameters(), *owner.buffers()] if isinstance(owner, torch.nn.Module) else []
    )
    if tensors or saved.device_type != "cuda" or not torch.cuda.is_available():
        return device_of(tensors)
    return torch.device("cuda", torch.cuda.current_device())

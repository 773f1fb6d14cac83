"""Variants whose graphs have symbolic sizes, so that one compilation serves a whole range."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.fx import Graph

from burnish.compiler.buckets.ladders import ladders_of
from burnish.compiler.buckets.rows import stitch_rows
from burnish.compiler.buckets.spans import Dimension
from burnish.compiler.dropin import Forward
from burnish.compiler.identity import leaves_of
from burnish.compiler.permissions import NONE, Permissions
from burnish.compiler.recipe import Recipe
from burnish.compiler.stitch import cache_key
from burnish.compiler.variants import Variant
from burnish.core import dynamo_api, torch_sizes
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.core.task import Model
from burnish.judge.workload import Workload


def compile_over(
    dimensions: Sequence[Dimension], forward: Forward, backend: Callable[..., Any], *conditions: Any
) -> Forward:
    """Like `compile_within`, with the dimensions symbolic from the first call on."""
    current = threading.local()

    def varying() -> AbstractContextManager[None]:
        leaves = current.leaves
        return torch_sizes.varying((leaves[axis.leaf], axis.position) for each in dimensions for axis in each.axes)

    compiled = dynamo_api.compile_within(forward, backend, varying, *conditions)

    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, current.leaves = getattr(current, "leaves", None), leaves_of(args, kwargs)
        try:
            return dynamo_api.once_no_thread_traces(compiled, (model, *args), kwargs)
        finally:
            current.leaves = outer

    return call


class RangeVariant(Variant):
    """Its plan holds ladders."""

    def __init__(self, dimensions: Sequence[Dimension], model: Model, plan: Plan | None, *modes: Any) -> None:
        self._dimensions = dimensions
        super().__init__(model, plan, *modes)

    def can_replay(self, workload: Workload) -> bool:
        return super().can_replay(workload) and not workload.train  # which has one recording, for one shape

    def _define_ops(self, plan: Plan) -> None:
        for ladder in ladders_of(plan).values():
            ladder.op()

    def _compiled(self, forward: Forward, conditions: Sequence[Any]) -> Forward:
        return compile_over(self._dimensions, forward, self._compile, *conditions)

    def _edit(self, plan: Plan, tf32: Tf32) -> tuple[Callable[[Graph], object], str | None]:
        return partial(stitch_rows, plan=plan, tf32=tf32), cache_key(plan, tf32)


class RangeVariants:
    """Those of one model. Buckets that run the same way get the same one, and so share its compilations."""

    def __init__(self) -> None:
        self.made: dict[object, Variant] = {}

    def get(
        self,
        dimensions: tuple[Dimension, ...],
        model: Model,
        plan: Plan | None,
        cuda_graphs: bool = False,
        eager_random: bool = False,
        max_autotune: bool = False,
        permissions: Permissions = NONE,
    ) -> Variant:
        modes = cuda_graphs, eager_random, max_autotune, permissions
        if (key := (dimensions, plan and plan.key, modes)) not in self.made:
            self.made[key] = RangeVariant(dimensions, model, plan, *modes)
        return self.made[key]

    def for_recipe(self, model: Model, recipe: Recipe) -> Variant:
        assert recipe.span
        modes = recipe.cuda_graphs, False, recipe.max_autotune, recipe.permissions
        return self.get(recipe.span.dimensions, model, recipe.plan, *modes)

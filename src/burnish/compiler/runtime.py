"""The forward of an optimized model: a confirmed variant for each shape or range, and Inductor for the rest."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from burnish.compiler.buckets.newcomers import Newcomers
from burnish.compiler.buckets.requests import Request
from burnish.compiler.buckets.routes import Callers, Route
from burnish.compiler.dropin import Forward, dropin, forward_of, plain_forward
from burnish.compiler.generation import CacheSize, Generation
from burnish.compiler.identity import QuickKeys, Signature, describe, leaves_of, signature_of
from burnish.compiler.recipe import Recipe
from burnish.compiler.variants import compile_for_any_shapes
from burnish.core.dynamo_api import once_no_thread_traces
from burnish.core.errors import BurnishError
from burnish.core.task import Model

TUNED, OTHER_INPUTS, GRADIENTS = "tuned", "other inputs", "gradients"
_MOST_MISSED = 64


class Runtime:
    """`closure` holds the tensors that a function reads besides its inputs, or is None if they are not known.

    A call takes the first route that admits it. `saved` is what a plan holds, which is more than the routes' recipes
    if some of it failed on this machine.
    """

    def __init__(
        self,
        model: Model,
        routes: Sequence[Route],
        closure: Sequence[torch.Tensor] | None,
        saved: Sequence[Recipe],
        newcomers: Newcomers | None = None,
    ) -> None:
        self.routes, self.saved = list(routes), list(saved)
        self.recipe = recipe = routes[0].recipe
        """The one that stands for the result in its report."""
        self.newcomers, self._callers, self._counting = newcomers, Callers(), threading.Lock()
        self.calls: Counter[str] = Counter()
        self.missed: Counter[str] = Counter()
        """The calls that no route took, by signature: the first few kinds."""
        self._closure = closure
        self._is_fixed = newcomers is None and not (recipe.summary.train or any(each.recipe.span for each in routes))
        self._shortcuts: dict[object, Route] = {}
        """Where routes are fixed, those that calls have taken, by their quick keys."""
        self._quick_key = QuickKeys()
        self._plain = plain_forward(model)
        general, untuned = self._plain, self._plain
        if recipe.summary.may_compile and not recipe.cache:  # as in transformers, prompts are read eagerly
            plan = None if recipe.span else recipe.plan
            general, untuned = compile_for_any_shapes(model, plan), compile_for_any_shapes(model, None)
        self._others = {OTHER_INPUTS: recipe.permissions.applied_to(general), GRADIENTS: untuned}

    def standing_for(self, model: Model) -> Model:
        sizes = [CacheSize(*route.recipe.cache) for route in self.routes if route.recipe.cache]
        return dropin(model, self, Generation(sizes).methods(type(model)) if sizes else None)

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger compilation, which should see the model itself
            return self._plain(model, *args, **kwargs)
        if self._is_fixed and not torch.is_grad_enabled() and (route := self._shortcut(args, kwargs)):
            with self._counting:
                self.calls[TUNED] += 1
                route.calls += 1
            return once_no_thread_traces(route.variant.forward, (model, *args), kwargs)
        self._callers.arrive()
        leaves = leaves_of(args, kwargs)
        needs_gradients = torch.is_grad_enabled() and self._needs_gradients(model, leaves)
        signature = signature_of(leaves) if needs_gradients == self.recipe.summary.train else None
        if self.newcomers is None:
            return self._serve(signature, needs_gradients, (model, *args), kwargs)
        if signature is not None and not any(route.covers(signature) for route in self.routes):
            self.newcomers.meet(model, Request(args, kwargs), self._add)
        with self.newcomers.held_off():
            return self._serve(signature, needs_gradients, (model, *args), kwargs)

    def _shortcut(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Route | None:
        route = self._shortcuts.get(key := self._quick_key(args, kwargs))
        if route is None and (route := self._route_for(signature_of(leaves_of(args, kwargs)))[0]):
            self._shortcuts[key] = route
        return route

    def _serve(
        self, signature: Signature | None, needs_gradients: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """`signature` is None for a call that no route may take."""
        route, forward = self._route_for(signature)
        how = TUNED if route else GRADIENTS if needs_gradients and not self.recipe.summary.train else OTHER_INPUTS
        with self._counting:
            self.calls[how] += 1
            if route:
                route.calls += 1
            elif signature is not None and (
                (kind := describe(signature)) in self.missed or len(self.missed) < _MOST_MISSED
            ):
                self.missed[kind] += 1
        if how == GRADIENTS and self.calls[how] == 1 and self.recipe.summary.status == "improved":
            message = (
                "This call needs gradients, so it runs without Burnish's kernels. For inference use torch.no_grad(), "
                "and for training optimize with train=True."
            )
            warnings.warn(message, stacklevel=6)
        forward = forward or self._others[how]
        if needs_gradients or not torch.is_grad_enabled():
            return once_no_thread_traces(forward, args, kwargs)
        with torch.no_grad():  # changes nothing here, and spares a compilation
            return once_no_thread_traces(forward, args, kwargs)

    def _route_for(self, signature: Signature | None) -> tuple[Route, Forward] | tuple[None, None]:
        for route in self.routes:
            if signature is not None and (forward := route.forward_for(signature, self._callers)):
                return route, forward
        return None, None

    def _add(self, route: Route) -> None:
        self.routes, self.saved = [*self.routes, route], [*self.saved, route.recipe]

    def _needs_gradients(self, model: Any, leaves: Sequence[Any]) -> bool:
        weights: Iterable[Any] | None = model.parameters() if isinstance(model, Module) else self._closure
        if weights is None or any(each.requires_grad for each in weights):
            return True
        return any(getattr(leaf, "requires_grad", False) for leaf in leaves)


def runtime_of(model: object, asker: str) -> Runtime:
    runtime = forward_of(model)
    if not isinstance(runtime, Runtime):
        given = type(model).__name__
        raise BurnishError(f"`{asker}` takes what `burnish.optimize` or `burnish.load` returned, not this {given}.")
    return runtime

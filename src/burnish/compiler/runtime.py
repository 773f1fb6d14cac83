"""The forward of an optimized model: the confirmed variant for calls like the example, and Inductor for the rest."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn import Module

from burnish.compiler.dropin import forward_of, plain_forward
from burnish.compiler.identity import leaves_of, signature_of
from burnish.compiler.recipe import Recipe
from burnish.compiler.variants import Variant, compile_for_any_shapes
from burnish.core.errors import BurnishError
from burnish.core.task import Model
from burnish.core.torch_api import once_no_thread_traces

TUNED, OTHER_INPUTS, GRADIENTS = "tuned", "other inputs", "gradients"


class Runtime:
    """`closure` holds the tensors that a function reads besides its inputs, or is None if they are not known.

    `saved` is what a plan holds, which is more than `recipe` if some of it failed on this machine.
    """

    def __init__(
        self, model: Model, recipe: Recipe, variant: Variant, closure: Sequence[torch.Tensor] | None, saved: Recipe
    ) -> None:
        self.recipe, self.variant, self.saved = recipe, variant, saved
        self.calls: Counter[str] = Counter()
        self._closure = closure
        self._plain = plain_forward(model)
        general, untuned = self._plain, self._plain
        if recipe.summary.may_compile:
            general, untuned = compile_for_any_shapes(model, recipe.plan), compile_for_any_shapes(model, None)
        self._others = {OTHER_INPUTS: recipe.permissions.applied_to(general), GRADIENTS: untuned}

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger compilation, which should see the model itself
            return self._plain(model, *args, **kwargs)
        leaves = leaves_of(args, kwargs)
        grad_enabled = torch.is_grad_enabled()
        needs_gradients, trains = grad_enabled and self._needs_gradients(model, leaves), self.recipe.summary.train
        if needs_gradients and not trains:
            how = GRADIENTS
        else:
            is_like_example = needs_gradients == trains and signature_of(leaves) == self.recipe.signature
            how = TUNED if is_like_example else OTHER_INPUTS
        self.calls[how] += 1
        if how == GRADIENTS and self.calls[how] == 1 and self.recipe.summary.status == "improved":
            message = (
                "This call needs gradients, so it runs without Burnish's kernels. For inference use torch.no_grad(), "
                "and for training optimize with train=True."
            )
            warnings.warn(message, stacklevel=5)
        forward = self.variant.forward if how == TUNED else self._others[how]
        if needs_gradients or not grad_enabled:
            return once_no_thread_traces(forward, (model, *args), kwargs)
        with torch.no_grad():  # changes nothing here, and spares a compilation
            return once_no_thread_traces(forward, (model, *args), kwargs)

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

"""The forward of an optimized model: the confirmed variant for calls like the example, and Inductor for the rest."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn import Module

from burnish.compiler.dropin import compile_forward, plain_forward
from burnish.compiler.summary import Summary
from burnish.compiler.variants import Variant
from burnish.core import torch_api
from burnish.judge.workload import Workload

TUNED, OTHER_INPUTS, GRADIENTS = "tuned", "other inputs", "gradients"


class Runtime:
    def __init__(self, workload: Workload, variant: Variant, summary: Summary, may_compile: bool) -> None:
        self.summary = summary
        self.calls: Counter[str] = Counter()
        self._variant = variant
        self._signature = _signature(_leaves(*workload.call))
        self._closure = [] if isinstance(workload.model, Module) else workload.state
        self._plain = plain_forward(workload.model)
        # A backend of its own, or a later dynamic compilation could shadow the tuned one in Dynamo's cache.
        general = compile_forward(workload.model, torch_api.compile_graph, dynamic=None) if may_compile else None
        self._general = general or self._plain

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger compilation, which should see the model itself
            return self._plain(model, *args, **kwargs)
        leaves = _leaves(args, kwargs)
        grad_enabled = torch.is_grad_enabled()
        if grad_enabled and self._needs_gradients(model, leaves):
            return self._untuned(GRADIENTS, model, args, kwargs)
        if _signature(leaves) != self._signature:
            return self._untuned(OTHER_INPUTS, model, args, kwargs)
        self.calls[TUNED] += 1
        if not grad_enabled:
            return self._variant.forward(model, *args, **kwargs)
        with torch.no_grad():  # changes nothing here, and spares a compilation
            return self._variant.forward(model, *args, **kwargs)

    def _needs_gradients(self, model: Any, leaves: Sequence[Any]) -> bool:
        weights: Iterable[Any] = model.parameters() if isinstance(model, Module) else self._closure
        return any(each.requires_grad for each in weights) or any(
            getattr(leaf, "requires_grad", False) for leaf in leaves
        )

    def _untuned(self, why: str, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.calls[why] += 1
        if why == GRADIENTS and self.calls[why] == 1 and self.summary.status == "improved":
            message = (
                "This call needs gradients, so it runs without Burnish's kernels. For inference use torch.no_grad()."
            )
            warnings.warn(message, stacklevel=6)
        return self._general(model, *args, **kwargs)


def _leaves(args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    if not kwargs and all(isinstance(each, torch.Tensor) for each in args):
        return args
    return torch_api.tree_leaves((args, [kwargs[name] for name in sorted(kwargs)]))


def _signature(leaves: Sequence[Any]) -> list[object]:
    """What a static compilation is specialized on, as far as it commonly changes from call to call."""
    return [
        (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else _constant(leaf) for leaf in leaves
    ]


def _constant(leaf: object) -> object:
    return leaf if isinstance(leaf, int | float | str) else type(leaf)

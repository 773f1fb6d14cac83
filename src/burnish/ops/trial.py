"""Judges a function against an op's reference by the one tolerance rule, outputs and gradients alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.judge.float64 import widen
from burnish.judge.tolerance import Comparison, compare_one
from burnish.ops.declaration import Op, Sampler, as_tuple, is_float


def evaluate(function: Callable[..., Any], args: Sequence[Any], grads: Sequence[Tensor] = ()) -> list[Tensor]:
    """The outputs. Given gradients of the first few, then also the gradient of each floating-point argument."""
    if not grads:
        with torch.no_grad():
            return list(as_tuple(function(*args)))
    leaves = [each.detach().requires_grad_() if is_float(each) else each for each in args]
    with torch.enable_grad():
        outputs = as_tuple(function(*leaves))
    found = torch.autograd.grad(outputs[: len(grads)], list(filter(is_float, leaves)), grads, materialize_grads=True)
    return [each.detach() for each in (*outputs, *found)]


class Trial:
    """One call of an op, with eager's answers and float64's. A reference must keep float64 inputs in float64."""

    def __init__(self, op: Op, args: Sequence[Any]) -> None:
        self.args = args
        sampler = Sampler(torch.Generator(args[0].device).manual_seed(1))
        differentiable = op.outputs(*args)[: op.differentiable_outputs]
        self.grads = [sampler.normal(*each.shape, dtype=each.dtype) for each in differentiable]
        self.eager = evaluate(op.reference, args, self.grads)
        self._exact = evaluate(op.reference, list(map(widen, args)), list(map(widen, self.grads)))
        floats = [name for name, each in zip(op.signature.parameters, args, strict=True) if is_float(each)]
        self._outputs = [f"output {index}" for index in range(op.output_count)]
        self._gradients = [f"the gradient of {name}" for name in floats]

    def check(self, function: Callable[..., Any], backward: bool) -> Comparison:
        return self.compare(evaluate(function, self.args, self.grads if backward else ()), backward)

    def compare(self, results: Sequence[Tensor], backward: bool) -> Comparison:
        """The first fault, with the largest error. A result that cannot be judged is a fault too."""
        names = self._outputs + self._gradients * backward
        if len(results) != len(names):
            return Comparison(f"{len(results)} results, where the reference has {len(names)}")
        found = dict(zip(names, map(compare_one, results, self.eager, self._exact), strict=True))
        faults = (
            f"{name} {one.fault or 'cannot be judged, since eager is far from float64'}"
            for name, one in found.items()
            if one.fault or not one.conclusive
        )
        worst = max(found.values(), key=lambda one: one.error)
        return Comparison(next(faults, None), worst.error, worst.eager_error)

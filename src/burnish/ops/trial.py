"""Judges a function against an op's reference by the one tolerance rule, outputs and gradients alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.judge.checks import typical_size
from burnish.judge.float64 import widen
from burnish.judge.tolerance import Comparison, compare_one
from burnish.ops.declaration import Op, Sampler, as_tuple, replaced


def evaluate(op: Op, function: Callable[..., Any], args: Sequence[Any], grads: Sequence[Tensor] = ()) -> list[Tensor]:
    """The outputs. Given gradients of the first few, then also the gradient of each argument that gets one."""
    if not grads:
        with torch.no_grad():
            return list(as_tuple(function(*args)))
    places = op.learning(args)
    leaves = [args[place].detach().requires_grad_() for place in places]
    with torch.enable_grad():
        outputs = as_tuple(function(*replaced(args, places, leaves)))
    found = torch.autograd.grad(outputs[: len(grads)], leaves, grads, materialize_grads=True)
    return [each.detach() for each in (*outputs, *found)]


def drawn_gradients(op: Op, args: Sequence[Any]) -> list[Tensor]:
    """For the outputs that carry one. An op without a backward gets none."""
    sampler = Sampler.seeded(1, args[0].device)
    differentiable = op.outputs(*args)[: op.differentiable_outputs * op.has_backward]
    return [sampler.normal(*each.shape, dtype=each.dtype) for each in differentiable]


def approximation_error(op: Op, args: Sequence[Any], output: Tensor) -> float | None:
    """‖output - exact‖ / ‖exact‖, where exact is what a lossy op approximates."""
    if op.lossy is None:
        return None
    exact = evaluate(op, op.lossy.exact, list(map(widen, args)))[0]
    return float((output.double() - exact).norm() / exact.norm().clamp(min=torch.finfo(torch.float64).tiny))


class Trial:
    """One call of an op, with eager's answers and float64's. A reference must keep float64 inputs in float64."""

    def __init__(self, op: Op, args: Sequence[Any]) -> None:
        self.op, self.args, self.grads = op, args, drawn_gradients(op, args)
        self._eager = self._canonical(evaluate(op, op.reference, args, self.grads))
        self._exact = self._canonical(evaluate(op, op.reference, list(map(widen, args)), list(map(widen, self.grads))))
        names = [op.names[place] for place in op.learning(args) if op.has_backward]
        self._outputs = [f"output {index}" for index in range(op.output_count)]
        self._gradients = [f"the gradient of {name}" for name in names]
        gradients = zip(names, self._exact[op.output_count :], strict=True)
        self._least_sizes = [0.0] * op.output_count
        self._least_sizes += [typical_size(each) if name in op.cancelling else 0.0 for name, each in gradients]

    def _canonical(self, results: Sequence[Tensor]) -> list[Tensor]:
        count = self.op.output_count
        return [*self.op.canonical(self.args, results[:count]), *results[count:]]

    def check(self, function: Callable[..., Any], backward: bool) -> Comparison:
        return self.compare(evaluate(self.op, function, self.args, self.grads if backward else ()), backward)

    def compare(self, results: Sequence[Tensor], backward: bool) -> Comparison:
        """The first fault, with the largest error. A result that cannot be judged is a fault too."""
        names = self._outputs + self._gradients * backward
        if len(results) != len(names):
            return Comparison(f"{len(results)} results, where the reference has {len(names)}")
        judged = zip(names, self._canonical(results), self._eager, self._exact, self._least_sizes, strict=False)
        found = {name: compare_one(one, near, true, least_size=size) for name, one, near, true, size in judged}
        faults = (
            f"{name} {one.fault or 'cannot be judged, since eager is far from float64'}"
            for name, one in found.items()
            if one.fault or not one.conclusive
        )
        worst = max(found.values(), key=lambda one: one.error)
        return Comparison(next(faults, None), worst.error, worst.eager_error)

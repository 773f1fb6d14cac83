"""The one tolerance rule: a result may be a small multiple as far from a float64 run as eager PyTorch is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple

import torch

from burnish.judge.distances import Errors, Sizes

MULTIPLE = 4
"""How many times eager's error a result may have."""

FLIPPED_SHARE = 0.02
"""The share of a whole model's output rows that may differ freely, since routing and argmax can flip."""

FEW = 8
"""On fewer values eager's error is luck: a number errs four times as much as an equally exact one in 16% of calls."""

SAMPLES = 16
"""The calls on which eager's error is then measured. That makes it 0.1%."""

Known = dict[tuple[int, int, float], Errors]
"""Eager's errors, kept by a caller who judges several results. It must keep the references alive and unchanged."""


class Nearby(NamedTuple):
    """One output of a call near the one that is judged."""

    distance: float
    """‖eager - exact‖"""
    size: float
    """‖exact‖"""

    @classmethod
    def of(cls, eager: torch.Tensor, exact: torch.Tensor) -> "Nearby":
        exact = exact.to(torch.cdouble)
        return cls(float((eager.to(torch.cdouble) - exact).norm()), float(exact.norm()))


def floor(dtype: torch.dtype) -> float:
    """The error allowed however exact eager is.

    One float32 product of ordinary length errs by 4 ulps, which eager can average away in a mean where a right
    result does not. Half types are summed in float32 and rounded once, so need less.
    """
    return torch.finfo(dtype).eps * (8 if dtype.itemsize >= 4 else 1)


def trust_limit(dtype: torch.dtype) -> float:
    """Where eager itself is further than this from float64, the input is ill-conditioned and proves nothing."""
    return 1e-2 if dtype.itemsize >= 4 else 1e-1


@dataclass(frozen=True)
class Comparison:
    fault: str | None = None
    error: float = 0.0
    """‖result - exact‖ / ‖exact‖, of the output where it is largest."""
    eager_error: float = 0.0
    conclusive: bool = True
    """False if eager was too far from float64 for some output to be judged."""


def compare(
    results: Sequence[torch.Tensor],
    eager: Sequence[torch.Tensor],
    exact: Sequence[torch.Tensor] | None,
    strict: bool = True,
    arithmetic: torch.dtype | None = None,
    least_sizes: Sequence[float] = (),
    known: Known | None = None,
    nearby: Callable[[int], Sequence[Nearby]] | None = None,
) -> Comparison:
    """Judge `results`. Strictly, every element counts; otherwise a few rows may differ.

    With no `exact` run, only gross faults are found: a distance from eager beyond the trust limit. That is the limit
    of `arithmetic`, the narrowest type that eager computed in, if the outputs are wider.

    `nearby` takes an output's index, and gives that output of up to `SAMPLES - 1` calls near this one.
    """
    if len(results) != len(eager):
        return Comparison(f"{len(results)} outputs, where the reference has {len(eager)}")
    references = [None] * len(eager) if exact is None else exact
    judged = zip(results, eager, references, least_sizes or [0.0] * len(eager), strict=True)
    each = [
        compare_one(one, near, true, strict, floor, size, arithmetic, known, partial(nearby, index) if nearby else None)
        for index, (one, near, true, size) in enumerate(judged)
    ]
    faults = (f"output {index} {one.fault}" for index, one in enumerate(each) if one.fault)
    worst = max((one for one in each if one.conclusive), key=lambda one: one.error, default=Comparison())
    return Comparison(next(faults, None), worst.error, worst.eager_error, all(one.conclusive for one in each))


def compare_one(
    result: torch.Tensor,
    eager: torch.Tensor,
    exact: torch.Tensor | None,
    strict: bool = True,
    least: Callable[[torch.dtype], float] = floor,
    least_size: float = 0.0,
    arithmetic: torch.dtype | None = None,
    known: Known | None = None,
    nearby: Callable[[], Sequence[Nearby]] | None = None,
) -> Comparison:
    """Errors are taken relative to the exact values, or to `least_size` where those are smaller."""

    def trusted(dtype: torch.dtype) -> float:
        return max(trust_limit(dtype), trust_limit(arithmetic or dtype))

    known, key, is_eager = {} if known is None else known, (id(eager), id(exact), least_size), result is eager
    least, exact = (trusted, eager) if exact is None else (least, exact)
    if (result.shape, result.dtype, result.device) != (eager.shape, eager.dtype, eager.device):
        return Comparison(f"is {describe(result)}, where the reference gives {describe(eager)}")
    if exact.shape != eager.shape:  # a size that depends on the data came out otherwise in float64
        return Comparison(conclusive=False)
    if eager.numel() == 0:
        return Comparison()
    if eager.is_complex():
        result, eager, exact = (torch.view_as_real(each.resolve_conj()) for each in (result, eager, exact))
    if not eager.is_floating_point():
        return _compare_discrete(result, eager, exact, strict)

    theirs = known[key] = known.get(key) or Errors(eager, Sizes(eager, exact, least_size))
    ours = theirs if is_eager else Errors(result, theirs.sizes)
    error, eager_error = ours.norm(), theirs.norm()
    if misplaced := ours.misplaced + (ours.confused if ours.confused > MULTIPLE * ours.disputed else 0):
        return Comparison(f"has {misplaced} NaN or infinite values out of place", error, eager_error)
    spared = 0 if strict else int(FLIPPED_SHARE * len(theirs.sizes.rows))
    if theirs.norm(spared) > trusted(eager.dtype):
        return Comparison(None, error, eager_error, conclusive=False)
    usual = theirs.norm(spared)
    passes_anyway = error <= max(MULTIPLE * usual / math.sqrt(SAMPLES), least(eager.dtype))
    if nearby and eager.numel() < FEW and not passes_anyway:
        usual = _usual_error(usual, theirs.sizes.norm, nearby(), trusted(eager.dtype))
    measures = [("relative error", ours.norm(spared), max(MULTIPLE * usual, least(eager.dtype)))]
    if strict:
        measures.append(("worst error", ours.worst(), max(MULTIPLE * theirs.worst(), 2 * least(eager.dtype))))
    faults = (f"has {name} {got:.1e} (allowed {limit:.1e})" for name, got, limit in measures if not got <= limit)
    return Comparison(next(faults, None), error, eager_error)


def _usual_error(own: float, size: float, nearby: Sequence[Nearby], trusted: float) -> float:
    """The root mean square of eager's relative error, over this call and those that are like it.

    Where a loss is near zero, any move makes it grow, and its error with it. And one flipped route would outweigh all
    the roundings, so an error counts as four times the median at most. Roundings pass that once in 140 calls.
    """
    others = [each.distance / size for each in nearby if each.size <= 2 * size and each.distance <= trusted * size]
    most = 4 * median([own, *others])
    return rms(torch.tensor([own, *(min(each, most) for each in others)]))


def _compare_discrete(result: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor, strict: bool) -> Comparison:
    """Integers have no near miss. A value must be eager's or float64's, but for about as many as those disagree on."""
    wrong = int(((result != exact) & (result != eager)).sum())
    allowed = MULTIPLE * int((eager != exact).sum()) + (0 if strict else int(FLIPPED_SHARE * eager.numel()))
    return Comparison(
        f"differs in {wrong} of {eager.numel()} elements (allowed {allowed})" if wrong > allowed else None
    )


def rms(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.double())) / math.sqrt(max(tensor.numel(), 1))


def describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"

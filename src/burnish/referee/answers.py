"""Holds one call's outputs against the reference's, by the tolerance rule."""

import math
from dataclasses import dataclass, field
from functools import partial

import torch

from burnish.core.errors import summarize
from burnish.judge import tolerance
from burnish.judge.distances import CHUNK_ELEMENTS
from burnish.judge.tolerance import Comparison, compare_one
from burnish.referee import second_look
from burnish.referee.diagnosis import locate
from burnish.referee.judgement import RejectionError
from burnish.referee.reference import Call, Outputs, Reference
from burnish.referee.trials import Trial

_FLOAT32_EPS = torch.finfo(torch.float32).eps
_MOST_SUM_ULPS = 256  # 3e-5, which is a tenth of what rounding the operands to TF32 or float16 costs
_FLOAT64_ULPS = 1024  # there is nothing wider, so eager's own error cannot be measured
_GROSS = 100
"""Where eager is far from float64, a result may still not be this many times as far."""


@dataclass
class Expected:
    call: Call
    eager: Outputs
    exact: Outputs | None


@dataclass
class Standard:
    """The rule as it applies to one problem. It learns the outputs' ordinary sizes as it goes."""

    reference: Reference
    sizes: dict[str, float] = field(default_factory=dict)
    """The least root mean square of each output on ordinary inputs."""
    proved: set[str] = field(default_factory=set)
    """Outputs that passed where eager was near float64."""
    first: Comparison | None = None
    caveat: str | None = None

    def expect(self, call: Call, eager: Outputs | None) -> Expected:
        """Without `eager`, that is computed after the float64 run, which then has more memory."""
        try:
            exact = None if self.caveat else self.reference.exact(call)
        except Exception as error:
            exact, self.caveat = None, f"does not run in float64 ({summarize(error)})"
        if eager is None:
            torch.cuda.empty_cache()
            eager = self.reference.eager(call)
        if exact is not None and _shapes(exact) != _shapes(eager):
            exact = None
            if not self.proved:
                self.caveat = "gives other shapes in float64"
        return Expected(call, eager, exact)

    def least_error(self, dtype: torch.dtype, equal_terms: bool = False) -> float:
        """The floor, with room for a float32 sum of n terms in plain order.

        That errs by about 0.15 √n ulps. Equal terms, as extreme inputs give, round alike: then it grows with n.
        """
        if dtype is torch.float64:
            return _FLOAT64_ULPS * torch.finfo(dtype).eps
        terms = self.reference.survey.longest_sum
        ulps = min(terms / 4 if equal_terms else math.sqrt(terms) / 2, _MOST_SUM_ULPS)
        return max(tolerance.floor(dtype), ulps * _FLOAT32_EPS)

    def judge(self, results: Outputs, expected: Expected, trial: Trial) -> None:
        """Raises `RejectionError`. It may change `results`."""
        check_structure(results, expected.eager)
        found = {name: self._compare(name, results, expected, trial) for name in expected.eager}
        if faulty := [name for name, each in found.items() if each.fault]:
            exact = (expected.exact or expected.eager)[faulty[0]]
            where, cause, is_certain = locate(results[faulty[0]], expected.eager[faulty[0]], exact)
            if not self._is_excused(faulty, results, expected, trial):
                cause = cause if is_certain else trial.cause or cause
                raise RejectionError("values", f"{faulty[0]} {found[faulty[0]].fault}", cause, where)
        conclusive = {name: each for name, each in found.items() if each.conclusive}
        self.proved |= conclusive.keys()
        if self.first is None and conclusive and not faulty and expected.exact:
            self.first = max(conclusive.values(), key=lambda each: each.error)
        for name in () if trial.is_extreme else conclusive:
            if size := _root_mean_square(expected.eager[name]):
                self.sizes[name] = min(size, self.sizes.get(name, math.inf))

    def _compare(self, name: str, results: Outputs, expected: Expected, trial: Trial) -> Comparison:
        result, eager = results[name], expected.eager[name]
        # Extreme inputs can make an output far smaller than the numbers behind it, as in exp(x) - 1.
        least_size = self.sizes.get(name, 0.0) if trial.is_extreme else 0.0
        if expected.exact is not None:
            least = partial(self.least_error, equal_terms=trial.is_extreme)
            found = compare_one(result, eager, expected.exact[name], True, least, least_size)
            if found.conclusive or (found.error > _GROSS * found.eager_error > 0):
                limit = f"has relative error {found.error:.1e}, where eager's own is {found.eager_error:.1e}"
                return found if found.conclusive else Comparison(limit, found.error, found.eager_error)
        found = compare_one(result, eager, eager, True, _without_float64, least_size)
        is_only_reference = expected.exact is None
        return found if is_only_reference or not found.fault else Comparison(conclusive=False)

    def _is_excused(self, names: list[str], results: Outputs, expected: Expected, trial: Trial) -> bool:
        def fault() -> str | None:
            return next(filter(None, (self._compare(name, results, expected, trial).fault for name in names)), None)

        if expected.exact is None:
            return False
        is_double = all(results[name].dtype is torch.float64 for name in names)
        nudge_size = self.least_error(torch.float64 if is_double else torch.float32, trial.is_extreme) / 4
        answers = results, expected.eager, expected.exact
        return second_look.excuse(self.reference, expected.call, answers, nudge_size, fault)


def _shapes(outputs: Outputs) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in outputs.items()}


def _without_float64(dtype: torch.dtype) -> float:
    """The distance from eager that is allowed where nothing is more exact."""
    return max(4 * torch.finfo(dtype).eps, 1e-4) if dtype is not torch.float64 else 1e-12


def check_structure(results: Outputs, eager: Outputs) -> None:
    if results.keys() != eager.keys():
        got, expected = (", ".join(sorted(each)[:6]) or "nothing" for each in (results, eager))
        raise RejectionError("structure", f"it gives {got}, where the reference gives {expected}")
    for aspect in (lambda each: (each.shape, each.dtype), lambda each: each.device):
        for name, right in eager.items():
            if aspect(results[name]) != aspect(right):
                got, expected = tolerance.describe(results[name]), tolerance.describe(right)
                raise RejectionError("structure", f"{name} is {got}, where the reference gives {expected}")


def _root_mean_square(tensor: torch.Tensor) -> float:
    if not tensor.is_floating_point() or not tensor.numel():
        return 0.0
    sample = tensor.reshape(-1)[:: max(tensor.numel() // CHUNK_ELEMENTS, 1) | 1].double()
    return float(sample.masked_fill(~(sample.abs() < 1e8), 0).square().mean().sqrt())  # without a mask's huge values

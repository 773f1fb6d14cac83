"""Compares the outputs of random models by their distribution, since a kernel may have a stream of its own."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

import torch

from burnish.referee.reference import Outputs

SAMPLES = 24
_SIGMAS = 8  # with this many samples, a false alarm is rarer than one in a hundred million
_CHANGE = "change from call to call"


class Distribution:
    """Of the reference's outputs for one input, known by a few measures of each against a pilot average."""

    def __init__(self, sample: Callable[[int], Outputs]) -> None:
        self._pilot: Outputs = {}
        for index in range(SAMPLES):
            for name, tensor in sample(index).items():
                self._pilot[name] = self._pilot.get(name, 0) + _real(tensor) / SAMPLES
                self._dtype = tensor.dtype
        self._measures = self._measure(map(sample, range(SAMPLES, 2 * SAMPLES + 1)))

    def fault(self, sample: Callable[[int], Outputs]) -> str | None:
        """Welch's test on each measure."""
        for key, theirs in self._measure(map(sample, range(SAMPLES + 1))).items():
            ours = self._measures[key]
            noise = math.sqrt((_variance(ours) + _variance(theirs)) / SAMPLES)
            if found := self._compare(key, theirs, noise):
                return found
        return None

    def fault_of_one(self, outputs: Outputs) -> str | None:
        """Weaker, for a call that cannot be repeated. Small outputs vary too wildly for it."""
        for key, theirs in self._measure([outputs, outputs]).items():
            is_testable = key[1] != _CHANGE and self._pilot[key[0]].numel() >= 1024
            if is_testable and (found := self._compare(key, theirs, 2 * math.sqrt(_variance(self._measures[key])))):
                return found
        return None

    def _compare(self, key: tuple[str, str], theirs: Sequence[float], noise: float) -> str | None:
        expected, got = statistics.fmean(self._measures[key]), statistics.fmean(theirs)
        rounding = 2 * torch.finfo(self._dtype).eps if self._dtype.is_floating_point else 0
        if abs(got - expected) <= _SIGMAS * noise + max(rounding, 1e-4):
            return None
        return f"{key[0]} has another distribution: its {key[1]} is {got:.4g}, where the reference's is {expected:.4g}"

    def _measure(self, samples: Iterable[Outputs]) -> dict[tuple[str, str], list[float]]:
        found: dict[tuple[str, str], list[float]] = {}
        previous: Outputs = {}
        for outputs in samples:
            current = {name: _real(outputs[name]) for name in self._pilot}
            for name in previous:
                now, pilot = current[name], self._pilot[name]
                norm = float(pilot.norm()) or 1.0
                noise = now - pilot
                measures = {"size": (now * (pilot / norm)).sum(), "spread": noise.norm()}
                measures[_CHANGE] = (now - previous[name]).norm()
                for axis, size in enumerate(now.shape):  # draws that are shared along an axis do not average out
                    measures[f"spread of sums along axis {axis}"] = noise.sum(axis).norm() / math.sqrt(max(size, 1))
                for measure, number in measures.items():
                    found.setdefault((name, measure), []).append(float(number) / norm)
            previous = current
        return found


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """A mask's infinities count as zero. NaN stays, and fails every comparison."""
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().nan_to_num(math.nan, 0, 0)


def _variance(numbers: Sequence[float]) -> float:
    mean = statistics.fmean(numbers)
    return sum((each - mean) ** 2 for each in numbers) / (len(numbers) - 1)

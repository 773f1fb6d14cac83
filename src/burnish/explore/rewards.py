"""A verdict as one number, and the figures of it that a search keeps."""

import math
import statistics
from dataclasses import replace

from burnish.judge.timing import LEAST_GAIN
from burnish.referee.judgement import Judgement
from burnish.store.journal import Trial

_FOR_BEING_RIGHT = 0.25


def heard(trial: Trial, found: Judgement) -> Trial:
    """Of a problem with several sizes, the one furthest from its floor counts, and the mean of the intervals."""
    timed = [case for case in found.cases or [found] if case.interval] if found else []
    lows = [case.interval[0] for case in timed if case.interval]
    return replace(
        trial,
        status=found.status,
        reason=found.reason,
        seed=found.seed,
        speedup=found.speedup,
        least_speedup=statistics.geometric_mean(lows) if lows else None,
        floor_fraction=min((case.floor_fraction or 0.0 for case in timed), default=None),
        traits=_traits(trial.language, timed[-1] if timed else found) if found else "",
    )


def reward_of(trial: Trial) -> float:
    """0 if wrong, else from 0.25 towards 1. The low end of the interval counts, so that noise earns nothing."""
    if trial.status != "accepted":
        return 0.0
    speedup = trial.least_speedup or 0.0
    return _FOR_BEING_RIGHT + (1 - _FOR_BEING_RIGHT) * speedup / (1 + speedup)


def is_gain(trial: Trial) -> bool:
    """Over the baseline."""
    return trial.status == "accepted" and (trial.least_speedup or 0) > LEAST_GAIN


def outruns(trial: Trial, other: Trial) -> bool:
    """Whether it is faster by more than the noise of both. An interval is taken to be symmetric on a log scale."""
    if not (trial.score and trial.least_speedup and other.speedup and other.least_speedup):
        return False
    return trial.least_speedup > LEAST_GAIN * other.speedup**2 / other.least_speedup


def _traits(language: str, found: Judgement) -> str:
    """The kind of a right candidate, by what the judge measured. A CPU shows no kernels, so there it is coarse."""
    words = [language]
    if launches := sum(kernel.launches or 0 for kernel in found.kernels):
        registers = max(kernel.registers or 0 for kernel in found.kernels)
        words += [f"launches<{2 ** launches.bit_length()}", f"registers<{64 * (registers // 64 + 1)}"]
        words += ["tensor-cores"] * any(kernel.tensor_core_instructions for kernel in found.kernels)
        words += ["tma"] * any(kernel.tma_instructions for kernel in found.kernels)
        words += ["spills"] * any(kernel.spill_bytes for kernel in found.kernels)
        words += ["library"] * ((found.own_share or 0) < 0.5)
    if found.error and found.eager_error and math.isfinite(ratio := found.error / found.eager_error) and ratio:
        words.append(f"error~2^{round(math.log2(ratio))}")
    return " ".join(words + ["unrepeatable"] * (found.repeatable is False))

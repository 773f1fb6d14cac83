"""Optimizes the model of one problem file."""

from pathlib import Path

from burnish.compiler.optimize import optimize
from burnish.core.device import resolve_device
from burnish.formats.kernelbench import KernelBenchTask
from burnish.judge.settings import allowing_tf32, tf32_allowed
from burnish.report.explanation import Explanation, explain


def optimize_file(path: Path, device: str, budget: float, allow_tf32: bool, progress: bool) -> Explanation:
    model, inputs = KernelBenchTask(path=path).load(resolve_device(device))
    with allowing_tf32(allow_tf32 or tf32_allowed()):
        return explain(optimize(model, inputs, budget=budget, progress=progress))

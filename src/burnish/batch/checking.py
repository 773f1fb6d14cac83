"""`burnish.check`, for objects and for files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from burnish import formats
from burnish.batch.single import choose
from burnish.core.device import resolve_device
from burnish.core.errors import BurnishError
from burnish.core.task import Model
from burnish.judge.workload import Workload
from burnish.referee.files import judge_file
from burnish.referee.hearing import judge
from burnish.referee.judgement import Judgement
from burnish.referee.objects import Given, ObjectTask
from burnish.referee.options import Options


def check(
    reference: Model | str | os.PathLike[str],
    candidate: Model | str | os.PathLike[str],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str = "auto",
    timeout: float = 300,
    memory_gb: float | None = None,
    baseline: str = "auto",
    allow_tf32: bool = False,
    backward: bool = False,
    sanitize: bool = False,
    profile: bool = False,
    sweep: bool = False,
    seed: int | None = None,
) -> Judgement:
    """Judge whether `candidate` computes what `reference` does, and how fast.

    Both are modules or functions, and `args` and `kwargs` are a typical call, on whose device the check runs. Or both
    are paths, as for `burnish check`. The candidate runs in another process. The result has `accepted`, `reason` and
    `speedup`, and prints as a report. Bad input, which a wrong candidate is not, raises `BurnishError`.
    """
    options = Options(
        timeout=timeout,
        memory_gb=memory_gb,
        baseline=baseline,
        allow_tf32=allow_tf32,
        backward=backward,
        sanitize=sanitize,
        profile=profile,
        sweep=sweep,
        seed=seed,
    )
    if isinstance(reference, str | os.PathLike) and isinstance(candidate, str | os.PathLike):
        if args is not None or kwargs is not None:
            raise BurnishError("A problem file has its own inputs. Leave out `args`, or pass the models themselves.")
        return check_file(Path(reference), Path(candidate), device, options)
    if not callable(reference) or not callable(candidate):
        kinds = f"{type(reference).__name__} and {type(candidate).__name__}"
        raise BurnishError(f"The reference and the candidate are {kinds}. Pass two modules or functions, or two paths.")
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list) and not (args is None and kwargs):
        raise BurnishError("`args` must be a tuple of the arguments of a typical call, such as (x,).")
    task = ObjectTask.of(reference, args or (), kwargs or {})
    found = Workload(reference, task.example, {}).device
    if device != "auto" and resolve_device(device) != found:
        raise BurnishError(f"The reference and its inputs are on {found}, not on {device}. Move them there.")
    return judge([(task, Given(candidate))], found, options, lambda _, used: f"burnish.check(..., seed={used})")


def check_file(problem: Path, candidate: Path, device: str, options: Options, case: str | None = None) -> Judgement:
    tasks = formats.tasks(problem)
    return judge_file(tasks if case is None else [choose(tasks, case)], problem, candidate, device, options)

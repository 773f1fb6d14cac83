"""Checks a candidate's file."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import torch

from burnish.core import source
from burnish.core.device import resolve_device
from burnish.core.errors import BurnishError
from burnish.core.task import Model, Task
from burnish.referee.hearing import judge
from burnish.referee.judgement import Judgement
from burnish.referee.options import Options


@dataclass(frozen=True)
class FileLoader:
    task: Task
    path: Path
    digest: str
    """Of the file, so that another version of it gets another folder to build in."""

    @classmethod
    def of(cls, task: Task, path: Path) -> "FileLoader":
        try:
            return cls(task, path.absolute(), source.digest(path.read_bytes()))
        except OSError as error:
            cause = "it does not exist" if isinstance(error, FileNotFoundError) else error.strerror
            raise BurnishError(f"Cannot read the candidate {path}: {cause}. Name one solution file.") from None

    def __call__(self, device: torch.device) -> Model:
        return self.task.candidate(self.path, device)


def judge_file(tasks: Sequence[Task], problem: Path, candidate: Path, device: str, options: Options) -> Judgement:
    resolved = resolve_device(device)

    def replay(task: Task, seed: int) -> str:
        words = ["burnish", "check", str(problem), str(candidate), "--device", str(resolved), "--seed", str(seed)]
        words += ["--case", task.case] if task.case else []
        for each in fields(options):
            given = getattr(options, each.name)
            if each.name not in ("seed", "progress") and given != each.default:
                words += [f"--{each.name.replace('_', '-')}", *[str(given)] * (given is not True)]
        return shlex.join(words)

    return judge([(task, FileLoader.of(task, candidate)) for task in tasks], resolved, options, replay)

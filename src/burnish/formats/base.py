"""What the tasks of every format have, beyond what the judge asks of a task."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from burnish.core.task import Model, Task
from burnish.formats.problem import SEED


@dataclass(frozen=True, kw_only=True)
class FileTask(Task):
    path: Path
    """The file that describes the problem."""
    group: str = ""
    """The problem's level, set or type of op, by which scores are totalled."""
    size: int = 0
    """Orders the cases of one problem."""

    def load(self, device: torch.device) -> tuple[Model, list[Any]]:
        """The reference and its inputs, for work that needs no second copy of the weights."""
        return self.reference(device), self.inputs(device, SEED)


AnyTask = TypeVar("AnyTask", bound=FileTask)


def case_name(values: Mapping[str, Any]) -> str:
    """Such as `m=64,n=128`, which a shell takes without quotes."""
    words = {name: "x".join(map(str, value)) if isinstance(value, tuple) else value for name, value in values.items()}
    return ",".join(f"{name}={word}" for name, word in words.items())


def told_apart(tasks: Sequence[AnyTask]) -> list[AnyTask]:
    """Cases of the same name get `#2` and so on. A timed one is the first to keep its name."""
    seen: Counter[str] = Counter()
    named = list(tasks)
    for index, task in sorted(enumerate(tasks), key=lambda item: not item[1].timed):
        seen[task.case] += 1
        if seen[task.case] > 1:
            named[index] = replace(task, case=f"{task.case}#{seen[task.case]}")
    return named

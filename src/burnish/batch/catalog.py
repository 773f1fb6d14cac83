"""The problems that some paths name, in an order that is the same on every machine."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from burnish import formats
from burnish.core.errors import BurnishError
from burnish.formats import detect, discovery
from burnish.formats.base import FileTask


@dataclass(frozen=True)
class Entry:
    path: Path
    """A file, or the folder of a GPU MODE or SOL-ExecBench problem."""

    @property
    def name(self) -> str:
        """With its folder, as in `level2/9_Matmul.py`, which is the same wherever the command runs."""
        return f"{self.path.resolve().parent.name}/{self.path.name}"

    @cached_property
    def tasks(self) -> list[FileTask]:
        """Empty for a problem that cannot be read. Its row says why."""
        try:
            return formats.tasks(self.path)
        except BurnishError:
            return []

    @property
    def group(self) -> str:
        return self.tasks[0].group if self.tasks else self.name.partition("/")[0]


def find(paths: Sequence[Path], apart_from: Path | None = None) -> list[Entry]:
    """`apart_from` is a folder that is not searched when it lies inside one of `paths`."""
    found: set[Path] = set()
    for path in paths:
        if not path.exists():
            raise BurnishError(f"{path} does not exist. Name problems, or folders of them.")
        if path.is_dir():
            problems = list(discovery.problems(path, apart_from))
        else:
            problems = [path.parent if path.name in detect.FOLDER_FILES else path]
        if not problems:
            raise BurnishError(
                f"{path} holds no problem: no .py file with `Model` and `get_inputs`, no task.yml and no definition "
                "in JSON. Name problems, or folders of them."
            )
        found.update(problem.resolve() if problem.name == ".." else problem.absolute() for problem in problems)
    entries: dict[str, Entry] = {}
    for entry in map(Entry, sorted(found)):
        if (first := entries.setdefault(entry.name, entry).path).resolve() != entry.path.resolve():
            raise BurnishError(
                f"{first} and {entry.path} would both be named {entry.name}. Bench them into separate files."
            )
    return sorted(entries.values(), key=lambda entry: natural(entry.name))


def shard(entries: Sequence[Entry], which: str) -> Sequence[Entry]:
    found = re.fullmatch(r"(\d+)/(\d+)", which)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise BurnishError(f"--shard takes I/N with I from 1 to N, such as 1/4, not {which!r}.")
    return entries[int(found[1]) - 1 :: int(found[2])]


def natural(name: str) -> str:
    """A key that sorts 9 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)

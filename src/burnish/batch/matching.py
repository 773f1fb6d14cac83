"""Says which problem each file in a folder of solutions is for."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from burnish.batch.catalog import Entry, natural
from burnish.core.errors import BurnishError
from burnish.formats import detect, discovery
from burnish.formats.flashinfer import DefinitionTask

_GENERATED = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+_kernel")
_PROBLEM_FILE = re.compile(r"eval|reference|task|template.*|utils")


@dataclass(frozen=True)
class Matches:
    """Files go by their path from the folder."""

    solutions: dict[str, list[str]] = field(default_factory=dict)
    """By the problem's name."""
    unmatched: dict[str, str] = field(default_factory=dict)
    """With the reason."""


def match(entries: Sequence[Entry], folder: Path) -> Matches:
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise BurnishError(f"{folder} {cause}. Give --candidates a folder of solutions.")
    folder = Path(os.path.normpath(folder.absolute()))
    index, matches = _Index(entries), Matches()
    for file, definition, helps in sorted(_files(folder), key=lambda item: natural(str(item[0]))):
        name = file.relative_to(folder)
        found = index.by_name(file, definition) or ([] if helps else index.by_folder(file, depth=len(name.parts)))
        if len(found) == 1:
            matches.solutions.setdefault(found[0].name, []).append(name.as_posix())
        elif found:
            matches.unmatched[name.as_posix()] = "could be for " + " or ".join(entry.name for entry in found)
        elif not helps:
            matches.unmatched[name.as_posix()] = "matches no problem"
    return matches


class _Index:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._stems: dict[str, list[Entry]] = defaultdict(list)
        self._definitions: dict[str, list[Entry]] = defaultdict(list)
        self._numbers: dict[int, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._stems[entry.path.name if entry.path.is_dir() else entry.path.stem].append(entry)
            if entry.tasks and isinstance(task := entry.tasks[0], DefinitionTask):
                self._definitions[task.name].append(entry)
            if number := re.fullmatch(r"(\d+)(_.*)?\.py", entry.path.name):
                self._numbers[int(number[1])].append(entry)

    def by_name(self, file: Path, definition: str) -> list[Entry]:
        if definition:
            return _closest(self._definitions[definition], file.parent.parent)
        if generated := _GENERATED.fullmatch(file.stem):
            return _closest(self._numbers[int(generated[2])], Path(f"level{int(generated[1])}"))
        return _closest(self._stems[file.stem], file.parent)

    def by_folder(self, file: Path, depth: int) -> list[Entry]:
        """The nearest of the `depth` folders above the file that is named after a problem."""
        found = (_closest(self._stems[folder.name], folder.parent) for folder in file.parents[:depth])
        return next(filter(None, found), [])


def _closest(entries: Sequence[Entry], folder: Path) -> list[Entry]:
    """Of problems with one name, those in a folder named as this one is, if there are any. Never another level's."""
    level = _level(folder)
    entries = [entry for entry in entries if level is None or _level(entry.path.resolve().parent) in (level, None)]
    alike = [
        entry
        for entry in entries
        if (parent := entry.path.resolve().parent).name == folder.name
        or (level is not None and _level(parent) == level)
    ]
    return alike or entries


def _level(folder: Path) -> int | None:
    found = re.fullmatch(r"level_?(\d+)", folder.name, re.IGNORECASE)
    return int(found[1]) if found else None


def _files(folder: Path) -> Iterator[tuple[Path, str, bool]]:
    """Each possible solution, the definition that it names, and whether it seems to be a part of another."""
    packages: set[Path] = set()
    for parent, folders, files in discovery.walk(folder):
        scripts = [file for file in files if file.suffix == ".py"]
        imported = discovery.imports([discovery.Outline.of(file) for file in scripts])
        packages |= {parent / name for name in folders if name in imported or parent in packages}
        parts = {file for file in scripts if _PROBLEM_FILE.fullmatch(file.stem) and detect.description(parent)}
        for file in (file for file in files if file.suffix == ".json"):
            fields = discovery.fields(file)
            if fields is None or "sources" in fields:  # one that does not parse is a solution that fails
                yield file, str((fields or {}).get("definition") or ""), False
                parts |= {parent / name for name in _source_paths((fields or {}).get("sources"))}
        for file in scripts:
            if file not in parts:
                yield file, "", file.stem in imported or parent in packages


def _source_paths(sources: object) -> list[str]:
    listed = sources if isinstance(sources, list) else []
    return [str(source.get("path")) for source in listed if isinstance(source, dict)]

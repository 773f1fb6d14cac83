"""Finds the problems in a folder, and tells them from helpers and solutions without running anything."""

import ast
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.formats import detect, modules


def problems(folder: Path, apart_from: Path | None = None) -> Iterator[Path]:
    """Files, and the folders of GPU MODE and SOL-ExecBench. One that is broken is still a problem."""
    for parent, folders, files in walk(folder):
        folders[:] = [name for name in folders if not apart_from or (parent / name).resolve() != apart_from.resolve()]
        if detect.description(parent):
            folders.clear()
            yield parent
            continue
        outlines = {file: Outline.of(file) for file in files if file.suffix == ".py"}
        imported = imports(list(outlines.values()))
        shared = any(detect.description(parent / name) for name in folders)  # a set's harness and templates are here
        for file, outline in outlines.items():
            if _is_problem(file, outline, used=shared or file.stem in imported):
                yield file
        yield from (file for file in files if file.suffix == ".json" and _is_definition(file))


def walk(folder: Path) -> Iterator[tuple[Path, list[str], list[Path]]]:
    """As `os.walk`, in order, through links, and without what is hidden or private."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield Path(parent), folders, [Path(parent, name) for name in sorted(names) if not name.startswith((".", "_"))]


@dataclass(frozen=True)
class Outline:
    """The names that a Python file defines and imports. A file that does not parse has none."""

    defined: frozenset[str] = frozenset()
    imported: frozenset[str] = frozenset()
    """Modules, by their first name."""
    borrowed: frozenset[str] = frozenset()
    """What it takes from other modules."""

    @classmethod
    def of(cls, path: Path) -> "Outline":
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            return cls()
        defined, imported, borrowed = set(), set(), set()
        for node in ast.walk(tree):
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                    defined.add(name)
                case ast.Import(names):
                    imported |= {alias.name.partition(".")[0] for alias in names}
                case ast.ImportFrom(module, names):
                    imported |= {module.partition(".")[0]} if module else {alias.name for alias in names}
                    borrowed |= {alias.asname or alias.name for alias in names}
        return cls(frozenset(defined), frozenset(imported), frozenset(borrowed))


def imports(outlines: Sequence[Outline]) -> set[str]:
    """The names of the files and folders that these files would take as their neighbours."""
    return {name for outline in outlines for name in outline.imported} - modules.NEVER_NEIGHBOURS


def fields(path: Path) -> dict[str, Any] | None:
    """Of a JSON file, or None if it does not parse."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return found if isinstance(found, dict) else {}


def _is_problem(path: Path, outline: Outline, used: bool) -> bool:
    names = outline.defined | outline.borrowed
    if {"Model", "get_inputs"} <= names:
        return True
    if used or names & {"ModelNew", "custom_kernel"}:
        return False
    helps = outline.defined and not re.match(r"\d", path.name)  # a name like KernelBench's cannot be imported
    return bool(outline.defined & {"Model", "get_inputs"}) or not helps


def _is_definition(path: Path) -> bool:
    found = fields(path)
    return "definitions" in path.parts if found is None else {"axes", "reference"} <= found.keys()

"""Failures that are certain to recur become restrictions, which refuse a candidate before anything is compiled.

A candidate words its own errors, so a name is banned only if this process finds it missing too.
"""

import ast
import importlib
import importlib.util
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from burnish.explore.settings import CandidateError
from burnish.explore.subjects import Subject
from burnish.store.journal import Trial
from burnish.store.memory import Memory, Restriction

_NO_ATTRIBUTE = re.compile(r"module '((?:torch|triton)(?:\.\w+)*)' has no attribute '(\w+)'")
_NO_NAME = re.compile(r"cannot import name '(\w+)' from '((?:torch|triton)(?:\.\w+)*)'")
_NO_PACKAGE = re.compile(r"needs the package (\w+),|imports `(\w+)`, which is not installed")
_TOO_LARGE = re.compile(r"out of resource: (shared memory|threads)")


def derive(subject: Subject, run: str, trial: Trial) -> tuple[str, Restriction] | None:
    """With its scope: the machine for a name, and for settings one family of sources on one problem."""
    name = None
    if found := _NO_ATTRIBUTE.search(trial.reason):
        name = f"{found[1]}.{found[2]}"
    elif found := _NO_NAME.search(trial.reason):
        name = f"{found[2]}.{found[1]}"
    elif found := _NO_PACKAGE.search(trial.reason):
        name = found[1] or found[2]
    if name and _is_missing(name):
        return subject.machine, Restriction("name", name, trial.reason, run, trial.number)
    if _TOO_LARGE.search(trial.reason) and trial.settings:
        return _scope(subject, trial), Restriction("settings", dict(trial.settings), trial.reason, run, trial.number)
    return None


def enforce(memory: Memory | None, subject: Subject, trial: Trial, source: str) -> None:
    """Raises `CandidateError` for source that is not Python, or that breaks a restriction."""
    try:
        with warnings.catch_warnings(action="ignore"):
            used = set(_names_used(ast.parse(source)))
    except SyntaxError as error:
        raise CandidateError(f"line {error.lineno} has a syntax error: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise CandidateError(f"it cannot be read as Python ({type(error).__name__})") from None
    for each in memory.restrictions(subject.machine, _scope(subject, trial)) if memory else ():
        if each.kind == "name" and each.banned in used and _is_missing(each.banned):
            raise CandidateError(f"it uses `{each.banned}`, with which an earlier trial failed: {each.evidence}")
        if each.kind == "settings" and all(_reaches(trial.settings.get(k), v) for k, v in each.banned.items()):
            raise CandidateError(f"its settings are no smaller than {each.banned}, which failed: {each.evidence}")


def banned_names(memory: Memory, subject: Subject) -> list[str]:
    return [each.banned for each in memory.restrictions(subject.machine) if _is_missing(each.banned)]


def _scope(subject: Subject, trial: Trial) -> str:
    return f"{subject.machine} {subject.key} {trial.family}"


def _reaches(given: Any, least: Any) -> bool:
    return bool(given >= least if type(given) is type(least) is int else given == least)


def _is_missing(name: str) -> bool:
    """Asked anew each time, since the package may have been installed since."""
    parent, _, last = name.rpartition(".")
    try:
        if parent and hasattr(module := importlib.import_module(parent), last):
            return False
        return (bool(parent) and not hasattr(module, "__path__")) or importlib.util.find_spec(name) is None
    except (ImportError, ValueError):
        return False


def _names_used(tree: ast.Module) -> Iterator[str]:
    """Dotted names, with aliases resolved. One under a `try` or an `if` may never be reached, and is left out."""
    aliases = {"torch": "torch", "triton": "triton"}
    nodes = list(_unconditional([tree]))
    for node in nodes:
        if isinstance(node, ast.Import):
            aliases |= {each.asname: each.name for each in node.names if each.asname}
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            aliases |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
            yield from (node.module.partition(".")[0], *(f"{node.module}.{each.name}" for each in node.names))
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            head, _, rest = ast.unparse(node).partition(".")
            if head in aliases:
                yield f"{aliases[head]}.{rest}"


def _unconditional(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, ast.Try | ast.If | ast.IfExp | ast.BoolOp):
            yield node
            yield from _unconditional(list(ast.iter_child_nodes(node)))

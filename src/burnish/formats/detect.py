"""Tells a problem's format from its path."""

from pathlib import Path

from burnish.core.errors import BurnishError
from burnish.core.task import Task
from burnish.formats import kernelbench


def tasks(path: Path) -> list[Task]:
    """One task for each size of the problem at `path`. None of its code runs."""
    if path.is_dir():
        raise BurnishError(f"{path} is a folder. Name one problem file, or run `burnish bench` on the folder.")
    return kernelbench.tasks(path)

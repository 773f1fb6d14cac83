"""Packages that only some commands need."""

import importlib
from typing import Any

from burnish.core.errors import BurnishError


def imported(name: str, needed_by: str, extra: str | None = None) -> Any:
    """`extra` installs the package, if that is not the one with its own name."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        fix = f"Run `pip install 'burnish[{extra or name}]'`."
        raise BurnishError(f"{needed_by} needs the package {name}. {fix} Importing it said: {error}") from None

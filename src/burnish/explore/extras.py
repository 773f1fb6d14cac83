"""Packages that only some searches need."""

import importlib
from typing import Any

from burnish.core.errors import BurnishError


def imported(name: str, needed_by: str) -> Any:
    """The package of the extra with the same name."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise BurnishError(f"{needed_by} needs the package {name}. Run `pip install 'burnish[{name}]'`.") from None

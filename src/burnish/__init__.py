"""Burnish: give it a PyTorch model and get back a faster one, with proof."""

import importlib
import random
from typing import TYPE_CHECKING, Any

from burnish.core.errors import BurnishError

if TYPE_CHECKING:
    from burnish import ops
    from burnish.batch.checking import check
    from burnish.compiler.optimize import optimize
    from burnish.report.explanation import explain

__version__ = "0.1.0"
__all__ = ["BurnishError", "check", "explain", "ops", "optimize"]

# Loaded on first use, so that `burnish --help` does not wait for PyTorch.
_HOMES = {
    "check": "burnish.batch.checking",
    "ops": "burnish.ops",
    "optimize": "burnish.compiler.optimize",
    "explain": "burnish.report.explanation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    stream = random.getstate()  # importing Rich draws from it
    home = importlib.import_module(_HOMES[name])
    random.setstate(stream)
    return home if name == "ops" else getattr(home, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

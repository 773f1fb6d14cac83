"""`burnish.save`."""

import os
from collections.abc import Mapping
from pathlib import Path

from burnish.compiler.plans import folder, manifest
from burnish.compiler.runtime import runtime_of
from burnish.core.errors import BurnishError


def save(model: object, path: str | os.PathLike[str]) -> None:
    """Write what `optimize` found for `model` to the folder `path`: source and a manifest, but no weights.

    The folder appears whole or not at all. It may replace an earlier plan, and nothing else.

    Raises:
        BurnishError: `model` is not an optimized one, or `path` cannot be written or holds other files.
    """
    save_with(model, as_path(path), {})


def save_with(model: object, path: Path, more_files: Mapping[str, str]) -> None:
    fields, files = manifest.encode(runtime_of(model, "save").saved)
    folder.write(path, fields, {**files, **more_files})


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BurnishError(f"`path` must name a plan's folder, and is a {type(path).__name__}. Check the order.")
    return Path(path).expanduser()

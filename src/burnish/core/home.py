"""Where Burnish keeps its files. The one place that reads Burnish's environment variables."""

import os
from pathlib import Path

from burnish.core.errors import BurnishError


def home() -> Path:
    """The folder of the store and of generated source: `BURNISH_HOME`, or `burnish` in the user's cache folder."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = Path(os.environ.get("BURNISH_HOME") or Path(cache, "burnish")).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BurnishError(f"Cannot create {path}: {error.strerror}. Set BURNISH_HOME to a writable folder.") from None
    return path

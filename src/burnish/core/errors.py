"""What Burnish raises, and how it words other people's exceptions."""

import sysconfig
import traceback
from pathlib import Path


class BurnishError(Exception):
    """Bad input, or a machine that cannot do what was asked. The message names the cause and the fix."""


def summarize(error: BaseException, limit: int = 300) -> str:
    """One line for a report: the type of the innermost cause and the start of its message."""
    while (inner := getattr(error, "inner_exception", None) or error.__cause__) is not None:
        error = inner
    message = " ".join(str(error).split())
    if len(message) > limit:
        message = message[: limit - 3] + "..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def blame(error: BaseException) -> str:
    """The summary of an error in the user's code, with the last line of that code that it passed through."""
    libraries = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    return summarize(error) + (f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else "")

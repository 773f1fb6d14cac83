"""What a command does to its own process."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Whatever models, compilers and their subprocesses print goes to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Ends the process, since a call that hangs in native code cannot be interrupted."""

    def give_up() -> None:
        print(
            f"burnish: Not done after {seconds:g} s. Raise --timeout, or lower --budget.", file=sys.stderr, flush=True
        )
        os._exit(2)

    timer = threading.Timer(seconds or 0, give_up)
    if seconds is not None:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()

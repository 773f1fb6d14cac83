"""Lines on standard error that say what long work is doing."""

import sys
import time


class Progress:
    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._start = time.monotonic()

    def __call__(self, message: str) -> None:
        if self._shown:
            print(f"burnish {time.monotonic() - self._start:4.0f}s  {message}", file=sys.stderr, flush=True)

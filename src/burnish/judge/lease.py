"""One timing at a time on a card, machine-wide, and an account of how long this process held it."""

import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

_holders: dict[Path, threading.Thread] = {}


def _folder() -> str:
    """The same for all users, whatever their TMPDIR."""
    return "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()


class Lease:
    """Turns on one device, shared with other Burnish processes through a lock file. A thread may nest them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.held_s = 0.0
        self.waited_s = 0.0
        name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else "cpu"
        self._path = Path(_folder(), f"burnish-{name}.lock")

    @contextmanager
    def hold(self, shared: bool = False) -> Iterator[None]:
        """A shared turn is for work that is not timed. It keeps out only those that time."""
        if _holders.get(self._path) is threading.current_thread():
            yield
            return
        asked = time.monotonic()
        with ExitStack() as stack:
            # An exclusive turn waits in a gate, or a stream of shared ones would keep it waiting for ever.
            with _locked(self._path.with_suffix(".gate"), fcntl.LOCK_EX):
                if not shared:
                    stack.enter_context(_locked(self._path, fcntl.LOCK_EX))
            if shared:
                stack.enter_context(_locked(self._path, fcntl.LOCK_SH))
            _holders[self._path], granted = threading.current_thread(), time.monotonic()
            self.waited_s += granted - asked
            try:
                yield
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
                    torch.cuda.empty_cache()
            finally:
                _holders.pop(self._path, None)
                self.held_s += time.monotonic() - granted


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[None]:
    # Read-only, and created only if missing: that is how another user's file in a sticky folder can be opened.
    handle = os.open(path, os.O_RDONLY if path.exists() else os.O_RDONLY | os.O_CREAT, 0o444)
    try:
        fcntl.flock(handle, kind)
        yield
    finally:
        fcntl.flock(handle, fcntl.LOCK_UN)  # closing alone would leave it locked by a child forked meanwhile
        os.close(handle)

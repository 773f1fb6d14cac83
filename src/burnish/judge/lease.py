"""One timing at a time on a card, machine-wide, and an account of how long this process held it."""

import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_holders: dict[Path, threading.Thread] = {}


class Lease:
    """Turns on one device, shared with other Burnish processes through a lock file. A thread may nest them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.held_s = 0.0
        self.waited_s = 0.0
        name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else "cpu"
        self._path = Path(tempfile.gettempdir(), f"burnish-{name}.lock")

    @contextmanager
    def hold(self) -> Iterator[None]:
        if _holders.get(self._path) is threading.current_thread():
            yield
            return
        asked = time.monotonic()
        # Read-only, and created only if missing: that is how another user's file in a sticky folder can be opened.
        handle = os.open(self._path, os.O_RDONLY if self._path.exists() else os.O_RDONLY | os.O_CREAT, 0o444)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX)
            _holders[self._path], granted = threading.current_thread(), time.monotonic()
            self.waited_s += granted - asked
            try:
                yield
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
                    torch.cuda.empty_cache()
            finally:
                del _holders[self._path]
                self.held_s += time.monotonic() - granted
        finally:
            fcntl.flock(handle, fcntl.LOCK_UN)  # closing alone would leave it locked by a child forked meanwhile
            os.close(handle)

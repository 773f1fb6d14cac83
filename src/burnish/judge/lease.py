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

_MOST_KEPT_IN_A_PAUSE = 0.05  # of the card's memory. Those whose turn it is need the rest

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
        self._paused_s = 0.0
        self._handle: int | None = None
        self._is_shared = False
        name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else "cpu"
        self._path = Path(_folder(), f"burnish-{name}.lock")

    @contextmanager
    def hold(self, shared: bool = False, brief: bool = False) -> Iterator[None]:
        """A shared turn is for work that is not timed. It keeps out only those that time.

        A brief one passes the queue, since a job that takes hundreds would wait for every other job each time.
        """
        if _holders.get(self._path) is threading.current_thread():
            yield
            return
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # those ahead in the queue may need it
        with _opened(self._path) as handle:
            self._wait(handle, shared, brief)
            _holders[self._path], granted = threading.current_thread(), self._own_clock()
            self._handle, self._is_shared = handle, shared
            try:
                yield
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
                    torch.cuda.empty_cache()
            finally:
                _holders.pop(self._path, None)
                self._handle = None
                self.held_s += self._own_clock() - granted

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let others have the card while this thread does without it. The rest of its turn then passes the queue."""
        handle, thread = self._handle, threading.current_thread()
        if handle is None or _holders.get(self._path) is not thread or self._fills_the_card():
            yield
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        del _holders[self._path]
        fcntl.flock(handle, fcntl.LOCK_UN)
        started, is_shared = time.monotonic(), self._is_shared
        try:
            yield
        finally:
            self._wait(handle, is_shared, brief=True)
            _holders[self._path], self._handle, self._is_shared = thread, handle, is_shared
            self._paused_s += time.monotonic() - started

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Give up a shared turn for a call that mostly compiles, and may hang. Those that time can ask about it."""
        if (handle := self._handle) is None or not self._is_shared:
            yield
            return
        with self.marking("aside"):
            fcntl.flock(handle, fcntl.LOCK_UN)
            yield
        self._wait(handle, shared=True)

    def is_set_aside(self) -> bool:
        """Whether any process is in such a call."""
        return self.is_marked("aside")

    @contextmanager
    def marking(self, name: str, alone: bool = False) -> Iterator[None]:
        """A mark on the card, which goes when the last process has left or died. With `alone`, they wait in line."""
        with _opened(self._path.with_suffix(f".{name}")) as mark:
            fcntl.flock(mark, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield

    def is_marked(self, name: str) -> bool:
        with _opened(self._path.with_suffix(f".{name}")) as mark:
            try:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _own_clock(self) -> float:
        return time.monotonic() - self._paused_s

    def _fills_the_card(self) -> bool:
        if self.device.type != "cuda":
            return False
        total = torch.cuda.get_device_properties(self.device).total_memory
        return bool(torch.cuda.memory_reserved(self.device) > _MOST_KEPT_IN_A_PAUSE * total)

    def _wait(self, handle: int, shared: bool, brief: bool = False) -> None:
        asked = time.monotonic()
        # An exclusive turn waits in a gate, or a stream of shared ones would keep it waiting for ever.
        with _opened(self._path.with_suffix(".gate")) as gate:
            if not brief:
                fcntl.flock(gate, fcntl.LOCK_EX)
            if not shared:
                fcntl.flock(handle, fcntl.LOCK_EX)
        if shared:
            fcntl.flock(handle, fcntl.LOCK_SH)
        self.waited_s += time.monotonic() - asked


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    # Read-only, and created only if missing: that is how another user's file in a sticky folder can be opened.
    handle = os.open(path, os.O_RDONLY if path.exists() else os.O_RDONLY | os.O_CREAT, 0o444)
    try:
        yield handle
    finally:
        fcntl.flock(handle, fcntl.LOCK_UN)  # closing alone would leave it locked by a child forked meanwhile
        os.close(handle)

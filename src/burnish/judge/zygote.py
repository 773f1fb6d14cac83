"""The process that workers are forked from, so that each starts in milliseconds with its imports done.

It runs as `python -m burnish.judge.zygote FD`. Unlike `multiprocessing`, that never imports the user's script.
"""

import contextlib
import ctypes
import gc
import os
import signal
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import psutil

from burnish.core.errors import summarize

_PR_SET_CHILD_SUBREAPER = 36


def serve_forks(control: Connection) -> None:
    """Answer `("fork", environment)` with a process id and `("kill", pid)` with its exit code, until the owner goes."""
    gc.disable()  # what imports make lasts, and walking it again and again delays the first fork
    control.recv()()
    gc.freeze()  # or each fork would copy every page, when its collector first walks the objects
    gc.enable()
    _adopt_orphans()
    children: set[int] = set()
    try:
        while True:
            verb, argument = control.recv()
            if verb == "kill":
                children.discard(argument)
                control.send(_kill(argument, spared=children))
                continue
            handle = recv_handle(control)
            if (pid := os.fork()) == 0:
                control.close()
                _become_worker(Connection(handle), argument)
            os.setpgid(pid, pid)  # a group of its own, so that killing it takes its compilers along
            os.close(handle)
            children.add(pid)
            control.send(pid)
    except (EOFError, OSError):
        for pid in children:
            _kill(pid, spared=children)


def _adopt_orphans() -> None:
    """A descendant whose parent ends becomes this process's child, so that not even a daemon gets away."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill(pid: int, spared: set[int]) -> int:
    """End a worker, and then all that it left behind."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    status = os.waitpid(pid, 0)[1]
    while orphans := [child.pid for child in psutil.Process().children() if child.pid not in spared]:
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)
    return os.waitstatus_to_exitcode(status)


def _become_worker(connection: Connection, environment: dict[str, str]) -> None:
    """Answer each `(function, args)` with `(True, result)` or `(False, reason)`. Never returns."""
    status = 1
    try:
        _adopt_orphans()
        os.environ.clear()
        os.environ.update(environment)
        while True:
            function, args = connection.recv()
            try:
                connection.send((True, function(*args)))
            except Exception as error:
                connection.send((False, summarize(error)))
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else 1
    finally:
        os._exit(status)


if __name__ == "__main__":
    serve_forks(Connection(int(sys.argv[1])))
    os._exit(0)  # nothing to save, and tearing down PyTorch takes a second

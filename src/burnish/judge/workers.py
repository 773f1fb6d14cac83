"""Processes that run a function and can be killed: a crash, a hang or a poisoned CUDA context stays inside them."""

import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, TypeVar

import psutil

from burnish.core.home import home, writing
from burnish.judge.zygote import serve_forks

Result = TypeVar("Result")

_SIGNALS = {each.value: each.name for each in signal.Signals}


class WorkerError(Exception):
    """A call raised, crashed or ran out of time. The message says which."""


class WorkerTimeoutError(WorkerError):
    pass


class Zygote:
    """A process that has run `prepare` and forks workers. It and they end when this process does."""

    def __init__(self, prepare: Callable[[], object], environment: Mapping[str, str] = os.environ) -> None:
        self._control, theirs = Pipe()
        self._lock = threading.Lock()
        with theirs:
            self._process = self._start(theirs, environment)
        self._control.send(prepare)
        self._owner = os.getpid()
        weakref.finalize(self, _end, self._control, self._process)

    def _start(self, control: Connection, environment: Mapping[str, str]) -> psutil.Process:
        with writing(path := home() / "workers.log"):
            log = path.open("a")
        with log:
            return psutil.Popen(
                [sys.executable, "-P", "-m", "burnish.judge.zygote", str(control.fileno())],
                pass_fds=[control.fileno()],
                env={**environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the owner to handle
            )

    @property
    def owned(self) -> bool:
        """False in a fork of the process that started it."""
        return self._owner == os.getpid()

    @property
    def alive(self) -> bool:
        return self.owned and not self._control.closed and not _has_ended(self._process, 0)

    def fork(self, environment: Mapping[str, str]) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        with theirs:
            return self._ask("fork", dict(environment), theirs), ours

    def kill(self, pid: int) -> int:
        return self._ask("kill", pid)

    def _ask(self, verb: str, argument: object, connection: Connection | None = None) -> int:
        with self._lock:
            try:
                self._control.send((verb, argument))
                if connection is not None:
                    send_handle(self._control, connection.fileno(), self._process.pid)
                return int(self._control.recv())
            except (EOFError, OSError):
                raise WorkerError(f"the worker processes are gone; see {home() / 'workers.log'}") from None
            except BaseException:  # interrupted half way, so the next answer would belong to this question
                self._control.close()
                raise


class ForkedZygote(Zygote):
    """A copy of this process, which spares the imports. It must have started no thread, and not the GPU's driver."""

    def _start(self, control: Connection, environment: Mapping[str, str]) -> psutil.Process:
        if pid := os.fork():
            return psutil.Process(pid)
        try:
            self._control.close()
            serve_forks(control)
        finally:
            os._exit(0)


def _has_ended(process: psutil.Process, within_s: float) -> bool:
    try:
        process.wait(within_s)
    except psutil.TimeoutExpired:
        return False
    return True


def _end(control: Connection, process: psutil.Process) -> None:
    control.close()
    _has_ended(process, 1)


class Worker:
    """One process, forked on first use and again after any failure. Module-level state lasts from call to call."""

    def __init__(self, zygote: Zygote, environment: Mapping[str, str] = os.environ) -> None:
        self._zygote, self._environment = zygote, environment
        self._process: tuple[int, Connection] | None = None
        self._closed = False
        self._lock = threading.Lock()

    def call(self, function: Callable[..., Result], *args: Any, timeout: float) -> Result:
        """Run an importable function there. Arguments and result must pickle."""
        with self._lock:
            if self._closed:
                raise WorkerError("the worker was closed")
            self._process = self._process or self._zygote.fork(self._environment)
            pid, connection = self._process
        try:
            succeeded, result = self._exchange(pid, connection, (function, args), timeout)
        except (EOFError, OSError):
            code = self._stop()
            how = (
                f"was killed by {_SIGNALS.get(-code, f'signal {-code}')}" if code < 0 else f"exited with status {code}"
            )
            raise WorkerError(f"its process {how}") from None
        except BaseException:
            self._stop()
            raise
        if not succeeded:
            self._stop()
            raise WorkerError(result)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        """Kill the process for good, from any thread. A call in progress fails."""
        self._closed = True
        self._stop()

    def _exchange(self, pid: int, connection: Connection, request: object, timeout: float) -> Any:
        connection.send(request)
        if not connection.poll(max(timeout, 0)):
            raise WorkerTimeoutError(f"did not finish in {timeout:.0f} s")
        return connection.recv()

    def _stop(self) -> int:
        with self._lock:
            process, self._process = self._process, None
        if process and self._zygote.alive:
            return self._zygote.kill(process[0])
        if process and self._zygote.owned:
            with suppress(ProcessLookupError):
                os.killpg(process[0], signal.SIGKILL)
        return -signal.SIGKILL

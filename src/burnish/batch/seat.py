"""What a Ray actor does with its device. Work runs in forked processes, so the actor survives a crash or a hang."""

import os
import pickle
from functools import partial

from burnish.core.errors import BurnishError
from burnish.judge.workers import Worker, WorkerError, Zygote


class Seat:
    """Calls come and go as bytes, so that the actor itself never imports PyTorch."""

    def __init__(self, preload: bytes, threads: str | None) -> None:
        # Ray holds OpenMP to an actor's share of the cores, which would make a CPU's times unlike those without Ray.
        self._environment = {name: text for name, text in os.environ.items() if name != "OMP_NUM_THREADS"}
        self._environment |= {"OMP_NUM_THREADS": threads} if threads else {}
        self._zygote = Zygote(partial(_call, preload), self._environment)
        self._worker = Worker(self._zygote, self._environment)

    def ping(self) -> None:
        """Returns if the actor lives."""

    def call(self, request: bytes, timeout: float, reuse: bool) -> bytes:
        """A pickled function and arguments give a pickled result, `BurnishError` or `WorkerError`."""
        try:
            return self._worker.call(_perform, request, timeout=timeout)
        except WorkerError as error:
            if not self._zygote.alive:  # the fault of the seat, so another should get the call
                raise
            return pickle.dumps(error)
        finally:
            if not reuse:
                self._worker.close()
                self._worker = Worker(self._zygote, self._environment)


def _call(function: bytes) -> None:
    pickle.loads(function)()


def _perform(request: bytes) -> bytes:
    function, args = pickle.loads(request)
    try:
        return pickle.dumps(function(*args))
    except BurnishError as error:
        return pickle.dumps(BurnishError(str(error)))

"""Local processes: several that compile on the CPU, and one that uses the device."""

import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from burnish.codegen import triton_api
from burnish.codegen.build import Binary, build
from burnish.core.device import Card
from burnish.core.nouns import Candidate, Problem
from burnish.judge import bench
from burnish.judge.workers import ForkedZygote, Worker, Zygote

Result = TypeVar("Result")

_MOST_BUILDERS = 12
_NICENESS = 10
_BUILD_TIMEOUT_S = 120
_WARM_UP_TIMEOUT_S = 300

_zygote: Zygote | None = None


def shared_zygote() -> Zygote:
    """This process's zygote. Asking early lets its imports overlap other work."""
    global _zygote
    if _zygote is None or not _zygote.alive:
        _zygote = Zygote(_preload)
    return _zygote


def fork_shared_zygote() -> None:
    """For a fresh worker, which has all imports done and has not touched the device."""
    global _zygote
    _zygote = ForkedZygote(_preload)


def _preload() -> None:
    triton_api.hash_installation()


def _build_meekly(problem: Problem, candidate: Candidate, arch: int) -> list[Binary]:
    """A timed call that had to share its core with a compiler would launch late."""
    os.nice(max(_NICENESS - os.nice(0), 0))
    return build(candidate, problem.inputs, arch, launchers=True)


class Executor:
    """The workers of one run. They start with it, and `close` kills them."""

    def __init__(self, device: torch.device, card: Card) -> None:
        count = min(len(os.sched_getaffinity(0)), _MOST_BUILDERS)
        self._card = card
        self._judge = Worker(shared_zygote())
        self._builders = [Worker(shared_zygote()) for _ in range(count)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for builder in self._builders:
            self._idle.put(builder)
        self._threads = ThreadPoolExecutor(count)
        self.warm = self._threads.submit(self._judge.call, bench.warm_up, device, timeout=_WARM_UP_TIMEOUT_S)

    def build(self, problem: Problem, candidate: Candidate) -> Future[list[Binary]]:
        return self._threads.submit(self._build, problem, candidate)

    def judge(self, step: Callable[..., Result], *args: Any, timeout: float) -> Result:
        return self._judge.call(step, *args, timeout=timeout)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in (self._judge, *self._builders):
            worker.close()

    def _build(self, problem: Problem, candidate: Candidate) -> list[Binary]:
        builder = self._idle.get()
        try:
            return builder.call(_build_meekly, problem, candidate, self._card.arch, timeout=_BUILD_TIMEOUT_S)
        finally:
            self._idle.put(builder)

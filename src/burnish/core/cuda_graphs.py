"""Recording CUDA graphs that share their memory."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from burnish.core.errors import summarize
from burnish.core.torch_api import drop_cublas_workspaces

_thread = threading.local()


class _KeepingGarbage:
    """Python collects at any moment, and to destroy an old CUDA graph would break the recording of a new one.

    The collector is the whole process's, so it stays off until the last thread has left.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside and self._was_enabled:
                gc.enable()


keeping_garbage = _KeepingGarbage()


@contextmanager
def recording() -> Iterator[Callable[[Callable[[], Any]], tuple[Any, Callable[[], None]]]]:
    """Gives a function that records a call, and returns its results and its replay.

    cuBLAS keeps a workspace for each stream. A replay needs one that lies in the graphs' memory, for their use alone.
    """
    pool = torch.cuda.graph_pool_handle()
    guard = nullcontext if getattr(_thread, "obstacles", None) is None else _refusing_to_wait

    def record(call: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with keeping_garbage, torch.cuda.graph(graph, pool, capture_error_mode="thread_local"), guard():
            results = call()
        return results, lambda: graph.replay()

    drop_cublas_workspaces()
    try:
        with torch.cuda.stream(torch.cuda.current_stream()):  # a recording that fails leaves its own stream current
            yield record
    except RuntimeError as error:
        note_obstacle(summarize(error))
        raise
    finally:
        drop_cublas_workspaces()


def is_recording(device: torch.device) -> bool:
    """Whether the current stream is being recorded, by whomever."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def on_trial() -> Iterator[list[str]]:
    """For code that may wait for the device. That would break its recording, and with it the random generator.

    Inside, such an op raises first. The setting is the whole process's, so code that has passed goes without it.
    The list grows with the obstacles that are noted, since a call that meets one just goes on without its graph.
    """
    _thread.obstacles = []
    try:
        yield _thread.obstacles
    finally:
        _thread.obstacles = None


def note_obstacle(obstacle: str) -> None:
    """Tells a trial, if this thread has one, why a call is not replayed."""
    if (obstacles := getattr(_thread, "obstacles", None)) is not None:
        obstacles.append(obstacle)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)

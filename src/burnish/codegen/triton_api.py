"""The one module that uses Triton's private API: compiling a module's kernels with no GPU context."""

import json
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from burnish.core.errors import BurnishError
from burnish.core.home import home

_archs: dict[int | str, int] = {}


@contextmanager
def compiling_only(arch: int | None) -> Iterator[list[CompiledKernel]]:
    """Inside, a launch compiles its kernel into Triton's caches and adds it to the list. Nothing runs.

    It is compiled for `arch` with no GPU needed, or if that is None for the current GPU. Triton derives signature and
    alignment from the arguments as usual, so meta tensors give the binary that a real launch will look for.
    """
    kernels: list[CompiledKernel] = []
    run: Callable[..., CompiledKernel] = JITFunction.run
    launcher, thread = CompiledKernel.__getitem__, threading.current_thread()

    def list_only(kernel: CompiledKernel, grid: Any) -> Any:
        """A module that has run launches its binaries directly, and would give them the null addresses."""
        is_inside = threading.current_thread() is thread
        return (lambda *_, **__: kernels.append(kernel)) if is_inside else launcher(kernel, grid)

    def compile_only(function: JITFunction[Any], *args: Any, warmup: bool, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread:
            return run(function, *args, warmup=warmup, **kwargs)
        try:
            kernels.append(run(function, *args, warmup=True, **kwargs))
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise BurnishError(
                f"A file in {triton.knobs.cache.dir} is damaged. Delete that folder, which is a cache."
            ) from None
        return None

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",  # the key of Triton's in-memory cache
        get_current_stream=lambda device=None: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    offline = nullcontext() if arch is None else mock.patch.object(triton.runtime.driver, "_active", driver)
    with (
        offline,
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(CompiledKernel, "__getitem__", list_only),
        _same_in_every_process(),
    ):
        yield kernels


@contextmanager
def compiling_in_parallel(arch: int | None = None) -> Iterator[None]:
    """As `compiling_only`, on a thread for each core. A kernel that does not compile fails when it is launched."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        with compiling_only(arch) as pending, triton.AsyncCompileMode(threads, ignore_errors=True):
            yield
        if arch is None:  # out here, so that the stubs go to the cache in which a launch will look
            kernels = {each.result(ignore_errors=True) if hasattr(each, "future") else each for each in pending}
            list(threads.map(build_launcher, kernels - {None}))


def target_arch() -> int:
    """The compute capability that a launch would now be compiled for. The interpreter stands in for Hopper."""
    if triton.knobs.runtime.interpret:
        return 90
    driver = triton.runtime.driver.active
    if (device := driver.get_current_device()) not in _archs:
        _archs[device] = int(driver.get_current_target().arch)
    return _archs[device]


def can_widen_buffers() -> bool:
    """Whether Gluon lets a view of shared memory reach past the buffer that it is taken of. Triton 3.8 refuses that."""
    return str(triton.__version__).startswith("3.6.")


@contextmanager
def _same_in_every_process() -> Iterator[None]:
    """Once Inductor has run, it points Triton at another cache and at PyTorch's ptxas, whose version is in every key.

    A process would then not find the binaries that another had compiled for it.
    """
    with triton.knobs.cache.scope(), triton.knobs.nvidia.scope():
        triton.knobs.cache.dir = str(home() / "triton")
        if Path(triton.knobs.nvidia.ptxas.path).is_relative_to(Path(torch.__file__).parent):
            triton.knobs.nvidia.ptxas = str(Path(nvidia.__file__).parent / "bin" / "ptxas")
        with mock.patch.object(nvidia, "get_ptxas_version", lambda arch=80: nvidia.get_ptxas(arch).version):
            yield


def load_onto_device(kernel: CompiledKernel) -> None:
    kernel._init_handles()


def build_launcher(kernel: CompiledKernel) -> None:
    """Compile the C stub that launches `kernel`, as its first launch otherwise would. Needs the driver's library."""
    from triton.backends.nvidia.driver import CudaLauncher

    CudaLauncher(kernel.src, kernel.metadata)


@contextmanager
def recording_launches() -> Iterator[dict[str, bytes]]:
    """Inside, the binary of each launched kernel is noted by its name. Autotuning leaves many others in memory."""
    binaries: dict[str, bytes] = {}
    describe = CompiledKernel.launch_metadata

    def note(kernel: CompiledKernel, *args: Any) -> Any:
        binaries[kernel.name] = kernel.asm["cubin"]
        return describe(kernel, *args)

    with mock.patch.object(CompiledKernel, "launch_metadata", note):
        yield binaries


def cuobjdump() -> str:
    return str(triton.knobs.nvidia.cuobjdump.path)


def ptxas(arch: int) -> str:
    return str(nvidia.get_ptxas(arch).path)


def hash_installation() -> None:
    """Triton hashes its own files for every process's cache keys, which takes a second. Forks inherit the result."""
    from triton.runtime.cache import triton_key

    triton_key()

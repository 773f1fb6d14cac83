"""The one module that uses Triton's private API: compiling a module's kernels with no GPU context."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction


@contextmanager
def compiling_only(arch: int) -> Iterator[list[CompiledKernel]]:
    """Inside, a launch compiles its kernel for `arch` into Triton's cache and adds it to the list. Nothing runs.

    Triton derives signature and alignment from the arguments as usual, so meta tensors give the binary that a real
    launch will look for.
    """
    kernels: list[CompiledKernel] = []
    run: Callable[..., CompiledKernel] = JITFunction.run

    def compile_only(function: JITFunction[Any], *args: Any, warmup: bool, **kwargs: Any) -> None:
        kernels.append(run(function, *args, warmup=True, **kwargs))

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",  # the key of Triton's in-memory cache
        get_current_stream=lambda device=None: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels


def build_launcher(kernel: CompiledKernel) -> None:
    """Compile the C stub that launches `kernel`, as its first launch otherwise would. Needs the driver's library."""
    from triton.backends.nvidia.driver import CudaLauncher

    CudaLauncher(kernel.src, kernel.metadata)


def cuobjdump() -> str:
    return str(triton.knobs.nvidia.cuobjdump.path)


def hash_installation() -> None:
    """Triton hashes its own files for every process's cache keys, which takes a second. Forks inherit the result."""
    from triton.runtime.cache import triton_key

    triton_key()

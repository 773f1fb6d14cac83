"""CUDA C++ kernels, compiled by NVRTC and launched on PyTorch's stream. No CUDA toolkit is needed.

Saved plans import `Kernels` from here, so its name and its two methods stay as they are.
"""

import functools
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from cuda.bindings import nvrtc

from burnish.core import cuda_driver, torch_api
from burnish.core.errors import BurnishError
from burnish.core.home import home, write_whole
from burnish.core.source import digest

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--prec-div=false")  # the division is Triton's

Argument = torch.Tensor | None | int | float
"""What a kernel takes as a pointer, a null pointer, an `int64` and a `double`."""

_thread = threading.local()


class Kernels:
    """The `extern "C"` kernels of a source, for one architecture such as `sm_90a`."""

    def __init__(self, source: str, arch: str) -> None:
        self.source, self.arch = source, arch
        self._functions: dict[tuple[str, int], int] = {}

    def launch(self, name: str, blocks: int, threads: int, shared_bytes: int, *args: Argument) -> None:
        if (launches := getattr(_thread, "launches", None)) is not None:
            launches.append(Launch(self, name, shared_bytes))
            return
        device = torch.cuda.current_device()
        function, stream = self._function(name, device), torch_api.stream_handle(device)
        cuda_driver.launch(function, blocks, threads, shared_bytes, stream, list(map(as_word, args)))

    def _function(self, name: str, device: int) -> int:
        cuda_driver.bind_context(device)
        if (name, device) not in self._functions:
            self._functions[name, device] = cuda_driver.load(cubin(self.source, self.arch), name, device)
        return self._functions[name, device]


def as_word(argument: Argument) -> int:
    """The 64 bits that a kernel gets."""
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<d", argument), "little")
    return (argument or 0) % 2**64


@dataclass(frozen=True)
class Launch:
    kernels: Kernels
    name: str
    shared_bytes: int

    @property
    def cubin(self) -> bytes:
        return cubin(self.kernels.source, self.kernels.arch)

    def load_onto_device(self) -> None:
        self.kernels._function(self.name, torch.cuda.current_device())


@contextmanager
def recording_only() -> Iterator[list[Launch]]:
    """Inside, this thread's launches are listed and nothing runs."""
    _thread.launches = []
    try:
        yield _thread.launches
    finally:
        _thread.launches = None


@functools.lru_cache(maxsize=8)
def cubin(source: str, arch: str) -> bytes:
    """From the cache on disk, where each binary starts with its own digest, so that a damaged one is made again."""
    name, stored = digest(source, arch, _OPTIONS, nvrtc.nvrtcVersion()[1:]), b""
    with suppress(BurnishError, OSError):
        stored = (home() / "cubin" / name).read_bytes()
    check, _, binary = stored.partition(b"\n")
    if check != digest(binary).encode():
        binary, _ = compile_source(source, arch)
        with suppress(BurnishError):  # the next process then compiles it too
            write_whole(home() / "cubin" / name, digest(binary).encode() + b"\n" + binary)
    return binary


def compile_source(source: str, arch: str) -> tuple[bytes, str]:
    """The binary, and what the compiler and the assembler said."""
    options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={arch}", "--ptxas-options=-v")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        said = log.decode(errors="replace").strip("\0 \n")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile for {arch}: {said}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary), said
    finally:
        nvrtc.nvrtcDestroyProgram(program)

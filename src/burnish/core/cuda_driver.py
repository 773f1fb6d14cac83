"""The few calls of CUDA's driver that PyTorch does not offer. Each needs this thread's context to exist."""

import ctypes
import functools
import threading
from types import SimpleNamespace
from typing import Any

import torch

_LAZY_PEER_ACCESS = 1  # the one flag that cuIpcOpenMemHandle takes
_STATIC_SHARED_BYTES, _MOST_DYNAMIC_SHARED_BYTES = 1, 8  # the numbers of those attributes of a function
_MOST_SHARED_BYTES_A_BLOCK = 97  # and of a device
_MOST_PARAMETERS = 4096  # of eight bytes, which is more than any card takes


class _IpcHandle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


class _Parameters(threading.local):
    """Of a thread's next launch. The driver copies as many as the kernel takes before it returns."""

    def __init__(self) -> None:
        self.values = (ctypes.c_uint64 * _MOST_PARAMETERS)()
        first = ctypes.addressof(self.values)
        self.pointers = (ctypes.c_void_p * _MOST_PARAMETERS)(*range(first, first + ctypes.sizeof(self.values), 8))


_parameters = _Parameters()


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        raise OSError(f"{name} failed with CUDA error {status}")


def _as_tensor(address: int, nbytes: int) -> torch.Tensor:
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def allocate_shareable(nbytes: int) -> tuple[torch.Tensor, bytes]:
    """Bytes, and the handle by which another process maps them. PyTorch's own sharing would expose a whole segment."""
    address, handle = ctypes.c_uint64(), _IpcHandle()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(nbytes))
    try:
        _call("cuIpcGetMemHandle", ctypes.byref(handle), address)
    except OSError:
        _call("cuMemFree_v2", address)
        raise
    return _as_tensor(address.value, nbytes), bytes(handle)


def free_shareable(tensor: torch.Tensor) -> None:
    _call("cuMemFree_v2", ctypes.c_uint64(tensor.data_ptr()))


def map_shared(handle: bytes, nbytes: int) -> torch.Tensor:
    address = ctypes.c_uint64()
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), _IpcHandle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
    return _as_tensor(address.value, nbytes)


def unpin_l2() -> None:
    """Lines that a kernel marked as persisting would outlast a flush. Cards without the feature refuse the call."""
    _library().cuCtxResetPersistingL2Cache()


def bind_context(device: int) -> None:
    """The one call that needs no context. PyTorch binds a new thread to its own only with the first kernel."""
    context = ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        _call("cuCtxSetCurrent", context)


def load(cubin: bytes, name: str, device: int) -> int:
    """The handle of a kernel. Each of its launches may ask for as much shared memory as the card has."""
    module, function, static, most = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    _call("cuModuleLoadData", ctypes.byref(module), cubin)
    _call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    _call("cuFuncGetAttribute", ctypes.byref(static), _STATIC_SHARED_BYTES, function)
    _call("cuDeviceGetAttribute", ctypes.byref(most), _MOST_SHARED_BYTES_A_BLOCK, device)
    _call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_BYTES, most.value - static.value)
    return function.value or 0


def launch(function: int, blocks: int, threads: int, shared_bytes: int, stream: int, words: list[Any]) -> None:
    _parameters.values[: len(words)] = words
    handle, queue = ctypes.c_void_p(function), ctypes.c_void_p(stream)
    _call("cuLaunchKernel", handle, blocks, 1, 1, threads, 1, 1, shared_bytes, queue, _parameters.pointers, None)

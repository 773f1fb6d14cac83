import ctypes
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

from burnish.core import cuda_driver

HANDLE, WORDS = ctypes.c_void_p, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64))


def test_threads_that_launch_at_once_each_pass_their_own_parameters(monkeypatch):
    """The stand-in for the driver takes a kernel's number of parameters from the size of its grid."""
    sent, seen, together = {1: [2**64 - 1, 0, 7], 2: [5] * 40}, {}, Barrier(2, timeout=60)

    @ctypes.CFUNCTYPE(ctypes.c_int, HANDLE, *[ctypes.c_uint] * 7, HANDLE, HANDLE, HANDLE)
    def driver(function, blocks, *rest):
        together.wait()
        seen[function] = [ctypes.cast(rest[-2], WORDS)[index][0] for index in range(blocks)]
        return 0

    def launch(function):
        cuda_driver.launch(function, len(sent[function]), 32, 0, 0, sent[function])

    monkeypatch.setattr(cuda_driver, "_library", lambda: SimpleNamespace(cuLaunchKernel=driver))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(launch, sent))
    assert seen == sent

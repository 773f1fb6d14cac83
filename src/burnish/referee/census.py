"""The kernels that a call launches on the GPU: whose they are, their time, and what their binaries hold."""

import json
import re
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from burnish.codegen import binaries, triton_api
from burnish.core.home import home

# For kernels that no PyTorch op is seen to launch: those in a CUDA graph, or of a library called from C++.
_LIBRARY_NAMES = re.compile(
    r"at::native|at_cuda_detail|cublas|cudnn|nvjet|xmma|gemv|pytorch_flash|^(void )?(cutlass::Kernel|fmha_|magma)"
    r"|^ampere_|^triton_(poi|red|per|tem|for)_|^Mem(cpy|set)|cunn_SoftMax|softmax_warp_|splitKreduce"
)


class Census:
    """Making one runs the call. Reading it needs no turn on the device."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._profiler = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])
        with triton_api.recording_launches() as self._cubins, self._profiler:
            call()
            torch.cuda.synchronize()

    def kernels(self) -> list[dict[str, Any]]:
        """The fields of a `Kernel` for each, the slowest first."""
        with tempfile.TemporaryDirectory() as folder:
            self._profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
            kernels = tally(json.loads(trace.read_text(errors="replace"))["traceEvents"])
        own = [kernel for kernel in kernels if kernel["own"]]
        for function in _functions(self._cubins.values()) if own else ():
            for kernel in own:
                if function.is_named(kernel["name"]) and kernel["registers"] in (function.registers, None):
                    kernel["spill_bytes"] = function.stack_bytes
                    kernel["tensor_core_instructions"], kernel["tma_instructions"] = function.tensor_core, function.tma
        return kernels


def tally(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """From the events of a profiler's trace."""
    ops = {each["args"].get("External id"): each["name"] for each in events if each.get("cat") == "cpu_op"}
    kernels: dict[str, dict[str, Any]] = {}
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            name, facts = event["name"], event.get("args", {})
            by_pytorch = ops.get(facts.get("External id", -1), "").startswith("aten::")
            first = {"name": name, "own": not (by_pytorch or _LIBRARY_NAMES.search(name)), "launches": 0, "ms": 0.0}
            first |= {"registers": facts.get("registers per thread"), "shared_bytes": facts.get("shared memory")}
            kernel = kernels.setdefault(name, first)
            kernel["launches"] += 1
            kernel["ms"] += event["dur"] / 1e3
    return sorted(kernels.values(), key=lambda kernel: -kernel["ms"])


def _functions(cubins: Iterable[bytes]) -> Iterator[binaries.Function]:
    """Of Triton's kernels and of extension modules. Code that was handed straight to the driver leaves no file."""
    for cubin in cubins:
        yield from binaries.functions_in(cubin)
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for path in sorted(mapped):
        is_installed = path.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "/usr", "/lib"))
        if path.endswith(".so") and (path.startswith(str(home())) or not is_installed) and Path(path).is_file():
            yield from binaries.functions_in(Path(path).read_bytes())

"""The device that work runs on, and what it can do at best."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from burnish.core.errors import BurnishError


@dataclass(frozen=True)
class Card:
    """What kernels are sized for. A CPU is a card with `arch` 0, for which no kernel is generated."""

    name: str
    arch: int
    """Compute capability as one number: 90 is Hopper."""
    processors: int
    shared_bytes: int
    """Shared memory that one block may use."""
    cache_bytes: int
    """The last-level cache."""

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls(_cpu_name(), 0, torch.get_num_threads(), 0, _cpu_cache_bytes())
        found = torch.cuda.get_device_properties(device)
        arch = 10 * found.major + found.minor
        shared_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(found.name, arch, found.multi_processor_count, shared_bytes, found.L2_cache_size)

    @property
    def has_tensor_cores(self) -> bool:
        """Whether the templates run here: they need Ampere's bf16 products and asynchronous copies."""
        return self.arch >= 80

    @property
    def has_tma(self) -> bool:
        return self.arch >= 90


@dataclass(frozen=True)
class Ceilings:
    """Rates measured on a card with vendor kernels."""

    bytes_per_s: float
    flops_per_s: Mapping[str, float]
    """Of large matrix products, by arithmetic: `half` and `fp32`."""


def resolve_device(name: str) -> torch.device:
    """The device that `--device` names; `auto` is the GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise BurnishError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "PyTorch finds no NVIDIA GPU" if torch.version.cuda else "this PyTorch was built without CUDA"
        raise BurnishError(f"Cannot use {name}: {cause}. Pass --device cpu, or run `burnish doctor`.")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise BurnishError(f"Cannot use {name}: this machine has {count} GPU(s). Use cuda:0 to cuda:{count - 1}.")
    return torch.device("cuda", device.index or 0)


def _cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _cpu_cache_bytes() -> int:
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(file.read_text().strip().removesuffix("K")) << 10 for file in files), default=32 << 20)

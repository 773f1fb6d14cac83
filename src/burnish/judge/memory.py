"""Tensors as raw memory: checksums, peaks, and allocations that are poisoned inside and guarded outside."""

from collections.abc import Sequence
from typing import Any

import psutil
import torch

from burnish.core.cuda_graphs import is_recording
from burnish.core.tensors import TensorSpec
from burnish.core.torch_api import Interceptor

aten = torch.ops.aten

# Repeated, each is a NaN in every float type of 16 bits or more. They differ, so that a kernel that copies what lies
# past an input to what lies past its output is seen.
UNWRITTEN = 0x7FF2
BEYOND_INPUT = 0x7FF5

_GUARD_BYTES = 16 << 10  # more than a tile's overhang, and a multiple of every alignment
_FINGERPRINT_WIDTH = 4096
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_UNFILLED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FILLED = {aten.zeros, aten.zeros_like, aten.new_zeros, aten.full, aten.full_like, aten.new_full, aten.clone}


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last, as integers of the same width."""
    return tensor.detach().as_strided((TensorSpec.of(tensor).span,), (1,)).view(_BITS[tensor.itemsize])


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Sums of the bits by row and by column, so that order counts. It takes little memory and no wait for a GPU."""
    bits = raw(tensor)
    whole = len(bits) - len(bits) % _FINGERPRINT_WIDTH
    rows = bits[:whole].view(-1, _FINGERPRINT_WIDTH)
    return torch.cat([rows.sum(1, dtype=bits.dtype), rows.sum(0, dtype=bits.dtype), bits[whole:]])


def extent(tensor: torch.Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + TensorSpec.of(tensor).span * tensor.itemsize)


def overlaps(tensor: torch.Tensor, extents: Sequence[range]) -> bool:
    own = extent(tensor)
    return any(max(own.start, other.start) < min(own.stop, other.stop) for other in extents)


class Guarded:
    """A tensor full of `pattern`, in memory that has more of it on both sides."""

    def __init__(self, spec: TensorSpec, device: torch.device | str, pattern: int) -> None:
        self._pattern, self._nbytes = pattern, (spec.misalignment + spec.span) * spec.dtype.itemsize
        self._block = torch.full((_GUARD_BYTES + (self._nbytes + 1) // 2,), pattern, dtype=torch.int16, device=device)
        # A storage of its own, so that the tensor's offset in it is what code expects of a new tensor.
        storage = self._block.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + self._nbytes]
        self.tensor, self.spec = _over(storage, spec), spec

    def trespass(self) -> str | None:
        """Where the guards were written to, if they were."""
        end, found = _GUARD_BYTES + self._nbytes, self._block.view(torch.uint8)
        clean = torch.full((_GUARD_BYTES // 2 + 1,), self._pattern, dtype=torch.int16, device=found.device)
        for side, start in (("before the start", 0), ("past the end", end)):
            changed = found[start : start + _GUARD_BYTES] != clean.view(torch.uint8)[start % 2 :][:_GUARD_BYTES]
            if count := int(changed.sum()):
                return f"{count} bytes {side}"
        return None


class GuardAllocations(Interceptor):
    """Poisons what `empty` and its kin hand out. New tensors are guarded too, and kept, up to `budget_bytes` in all."""

    def __init__(self, budget_bytes: int) -> None:
        super().__init__()
        self.guarded: list[Guarded] = []
        self._budget_bytes = budget_bytes

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile` would run eagerly inside, and other code would be checked than is timed

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = getattr(op, "overloadpacket", None)
        if kind not in _UNFILLED | _FILLED or (device := _plain_device(args, kwargs)) is None:
            return op(*args, **kwargs)
        result = op(*args, **kwargs) if kind in _FILLED else op(*args, **kwargs | {"device": torch.device("meta")})
        spec = TensorSpec.of(result)
        if spec.span and spec.nbytes + 2 * _GUARD_BYTES <= self._budget_bytes:
            self._budget_bytes -= spec.nbytes + 2 * _GUARD_BYTES
            self.guarded.append(Guarded(spec, device, UNWRITTEN))
            # Another tensor on the same memory, which the caller may give autograd history or new strides.
            tensor = _over(self.guarded[-1].tensor.untyped_storage(), spec)
            return tensor.copy_(result) if kind in _FILLED else tensor
        if kind in _UNFILLED:
            spoil(result := op(*args, **kwargs))
        return result


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


class PeakMemory:
    """After its block, `nbytes` is the most that PyTorch had allocated on a GPU beyond what it had at the start."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.nbytes: int | None = None

    def __enter__(self) -> "PeakMemory":
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            self._before = torch.cuda.memory_allocated(self._device)
        return self

    def __exit__(self, *_: object) -> None:
        if self._device.type == "cuda":
            self.nbytes = torch.cuda.max_memory_allocated(self._device) - self._before


def spoil(tensor: torch.Tensor) -> None:
    """Set every bit, which is NaN."""
    raw(tensor).fill_(-1 if tensor.itemsize > 1 else 255)


def _over(storage: torch.UntypedStorage, spec: TensorSpec) -> torch.Tensor:
    tensor = torch.empty(0, dtype=spec.dtype, device=storage.device)
    return tensor.set_(storage, spec.misalignment, spec.shape, spec.strides)


def _plain_device(args: Any, kwargs: dict[str, Any]) -> torch.device | None:
    """Where a factory's result goes, if it is an ordinary tensor that may be put elsewhere."""
    like = args[0] if isinstance(args[0], torch.Tensor) else torch.empty(0, device="cpu")
    is_dense = like.layout == (kwargs.get("layout") or torch.strided) == torch.strided
    if type(like) not in (torch.Tensor, torch.nn.Parameter) or not is_dense or like.is_quantized or like.is_nested:
        return None
    device = torch.device(kwargs.get("device") or like.device)
    if "out" in kwargs or kwargs.get("pin_memory") or device.type not in ("cpu", "cuda"):
        return None
    return None if is_recording(device) else device  # the poison would become part of the graph

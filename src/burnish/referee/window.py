"""Memory that two processes share, through which tensors pass as raw bytes, a windowful at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from burnish.core import cuda_driver
from burnish.judge.memory import raw

_HOST_BYTES = 16 << 20
_DEVICE_BYTES = 256 << 20  # each windowful costs two switches of the GPU between processes


@dataclass(frozen=True)
class Window:
    memory: torch.Tensor
    address: Path | bytes
    """By which another process opens it."""

    @classmethod
    def open(cls, address: Path | bytes) -> "Window":
        """A file is created if it is missing."""
        if isinstance(address, bytes):
            return cls(cuda_driver.map_shared(address, _DEVICE_BYTES), address)
        return cls(torch.from_file(str(address), shared=True, size=_HOST_BYTES, dtype=torch.uint8), address)

    @classmethod
    def on_gpu(cls) -> "Window":
        return cls(*cuda_driver.allocate_shareable(_DEVICE_BYTES))

    def starts(self, tensors: Sequence[torch.Tensor]) -> range:
        """Of each windowful, in the bytes of all the tensors laid end to end."""
        return range(0, sum(raw(tensor).nbytes for tensor in tensors), len(self.memory))

    def fill(self, tensors: Sequence[torch.Tensor], start: int) -> None:
        for part, shared in self._parts(tensors, start):
            shared.copy_(part)
        self._finish()

    def drain(self, tensors: Sequence[torch.Tensor], start: int) -> None:
        for part, shared in self._parts(tensors, start):
            part.copy_(shared)
        self._finish()

    def _parts(self, tensors: Sequence[torch.Tensor], start: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        offset = -start
        for bits in map(raw, tensors):
            low, high = max(offset, 0), min(offset + bits.nbytes, len(self.memory))
            if low < high:
                yield bits.view(torch.uint8)[low - offset : high - offset], self.memory[low:high]
            offset += bits.nbytes

    def _finish(self) -> None:
        if self.memory.device.type == "cuda":
            torch.cuda.synchronize()

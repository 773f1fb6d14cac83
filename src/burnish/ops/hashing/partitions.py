"""Launches the kernels of `partitions.cu`. Keys are contiguous single integers, and there is at least one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.codegen import triton_api
from burnish.codegen.nvrtc import Argument
from burnish.codegen.sizes import cdiv
from burnish.ops.cuda_source import CudaSource
from burnish.ops.declaration import Kernel

SOURCE = CudaSource.read("burnish.ops.hashing", "runs.cuh", "partitions.cu")
_HELD = 16  # as in the source
_MOST_PARTITIONS = 2**13  # a tile then has two records for each, and with fewer their reads would be scattered
_ROOMY_ARCHS = 90, 100, 103  # whose blocks may have 227 KiB of shared memory


@dataclass(frozen=True)
class Partitions:
    slots: int
    """Of a partition's table, at 12 bytes each."""
    tile: int = 2**14
    """The keys that a block sorts, at 10 bytes each."""

    @property
    def kernel(self) -> Kernel:
        return Kernel(
            f"partitions-{self.slots}",
            lambda _, keys: [self.first_positions(keys.contiguous())],
            declines=self.declines,
        )

    def declines(self, keys: Tensor) -> str | None:
        if keys.numel() > keys.shape[0]:
            return "the keys are rows"
        if keys.numel() > (most := _MOST_PARTITIONS * self.slots // 2):
            return f"there are {len(keys)} keys, and it takes {most}"
        has_arch = keys.device.type in ("cuda", "cpu", "meta") and not torch.version.hip
        return None if has_arch and triton_api.target_arch() in _ROOMY_ARCHS else "it needs sm_90's shared memory"

    def first_positions(self, keys: Tensor) -> Tensor:
        positions = self._search(keys, ranks=False, numbers=True)[1]
        assert positions is not None
        return positions

    def distinct(self, keys: Tensor, inverts: bool) -> tuple[Tensor, Tensor | None]:
        """All is launched before the one wait for the device, so the result is allocated for the most it can hold."""
        marks, inverse = self._search(keys, ranks=True, numbers=inverts)
        assert marks is not None
        found = torch.empty_like(keys)
        self._launch(
            "copy_marked", keys, 8 * cdiv(len(keys), self.tile), self.tile // _HELD // 4, 0, keys, marks, found
        )
        found = found[: int(marks[-1, 1])]
        return found.clone() if 2 * len(found) < len(keys) else found, inverse

    def _search(self, keys: Tensor, ranks: bool, numbers: bool) -> tuple[Tensor | None, Tensor | None]:
        """The marks of the first occurrences if `ranks`, and if `numbers` each key's first occurrence or its rank."""
        count, tile, threads = keys.shape[0], self.tile, self.tile // _HELD
        tiles, bits = cdiv(count, tile), max(1, (cdiv(count, self.slots // 2) - 1).bit_length())
        hashes, origins = keys.new_empty(count, dtype=torch.int64), keys.new_empty(count, dtype=torch.int16)
        starts = origins.new_empty(tiles, 2**bits + 1)
        marks = keys.new_empty(tiles * tile // 32, 2, dtype=torch.int32) if ranks else None
        leaders = torch.empty_like(origins) if numbers else None
        records = hashes, origins, starts
        self._launch(
            "sort_tiles", keys, tiles, threads, 10 * tile + (4 << bits), keys, count, bits, *records, leaders, marks
        )
        firsts = keys.new_empty(count, dtype=torch.int32) if numbers else None
        self._launch(
            "find_firsts", keys, 2**bits, self.slots // _HELD, 12 * self.slots, *records, tiles, bits, marks, firsts
        )
        if marks is not None:
            marks[:, 1].cumsum_(0)
        if not numbers:
            return marks, None
        out = hashes  # which nothing reads any more
        self._launch(
            "number_keys", keys, tiles, threads, 4 * tile, firsts, origins, starts, leaders, marks, count, bits, out
        )
        return marks, out

    def _launch(self, name: str, keys: Tensor, blocks: int, threads: int, shared_bytes: int, *args: Argument) -> None:
        SOURCE.launch(
            name,
            blocks,
            threads,
            *args,
            shared_bytes=shared_bytes,
            Element=keys.dtype,
            TILE=self.tile,
            SLOTS=self.slots,
        )


PARTITIONS = Partitions(2**14)

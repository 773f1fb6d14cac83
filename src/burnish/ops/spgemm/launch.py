"""Launches of `bins.cu` and `rows.cu`. Rows are counted and then filled, each in the least table that holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.codegen.nvrtc import Argument
from burnish.codegen.sizes import cdiv
from burnish.ops.cuda_source import Constant, CudaSource
from burnish.ops.spmm.entries import Entries

_SOURCE = CudaSource.read("burnish.ops", "hashing/runs.cuh", "spgemm/bins.cu", "spgemm/rows.cu")
_THREADS, _BINS = 256, 5  # a bin for each of four tables, and one for the bitmap
_MOST_OWNED_WORDS = 31  # 62 KiB a block, so an H100's processor holds three. It is odd, as shared memory's banks want


class Csr(NamedTuple):
    """Its indices have not been checked."""

    starts: Tensor
    columns: Tensor
    values: Tensor
    width: int

    @classmethod
    def of(cls, entries: Entries) -> "Csr":
        """They must be in order."""
        return cls(entries.row_starts(), entries.columns, entries.values, entries.shape[1])


@dataclass(frozen=True)
class Table:
    """A hash table that is at most half full."""

    longest_row: int
    team: int
    """The threads that share it."""


# Counting knows only a row's products, which are several times its entries.
_COUNTING = Table(64, 8), Table(512, 32), Table(2048, _THREADS), Table(8192, _THREADS)
# Ranking takes time as the square of a row's length.
_FILLING = Table(32, 8), Table(64, 16), Table(128, 32), Table(512, _THREADS)


def spgemm(a: Csr, b: Csr) -> tuple[Tensor, Tensor, Tensor] | None:
    """As the reference, or None unless both are valid with ascending columns. Neither is without entries.

    No product is stored. It waits for the device twice, to learn which kernels each pass needs.
    """
    product = _Product(a, b)
    is_untidy, *listed = product.survey()
    if is_untidy:
        return None
    product.run(_COUNTING, listed, None, None)
    _, *listed, entries = product.list_by_length()
    columns, sums = product.starts.new_empty(entries), product.a.values.new_empty(entries)
    product.run(_FILLING, listed, columns, sums.zero_() if listed[-1] else sums)
    return product.starts, columns, sums.to(a.values.dtype)


class _Product:
    def __init__(self, a: Csr, b: Csr) -> None:
        self._sum = torch.promote_types(a.values.dtype, torch.float32)
        self._index = torch.promote_types(a.columns.dtype, b.columns.dtype)
        self.a = self._converted(a)
        self._b = self.a if b is a else self._converted(b)
        self._rows = a.starts.shape[0] - 1
        self._tallies = a.starts.new_zeros(2 * (1 + _BINS) + 1, dtype=torch.int64)  # for each pass, and the entries
        self._lists = a.starts.new_empty(_BINS * self._rows, dtype=torch.int32)
        self.starts = self._tallies.new_empty(self._rows + 1)

    def survey(self) -> list[int]:
        if self._b is not self.a:
            self._survey(self._b, None)
        self._survey(self.a, self._b.starts)
        return self._tallies.tolist()[: 1 + _BINS]

    def list_by_length(self) -> list[int]:
        """Also turns the lengths into starts. The last number is that of the entries."""
        tallies, longest = self._tallies[1 + _BINS :], (each.longest_row for each in _FILLING)
        blocks = cdiv(self._rows, _THREADS)
        self._launch("list_rows", blocks, 8, 0, self.starts, self._rows, tallies, self._lists, *longest)
        tallies[-1] = self.starts.cumsum_(0)[-1]
        return tallies.tolist()

    def run(self, tables: Sequence[Table], listed: Sequence[int], columns: Tensor | None, sums: Tensor | None) -> None:
        args = *self.a[:3], *self._b[:3], self.starts, columns, sums, self._lists
        if listed[-1]:
            owned = min(cdiv(self._b.width, 32 * _THREADS) | 1, _MOST_OWNED_WORDS)
            sizes = len(tables) * self._rows, owned, self._b.width
            self._launch("bitmap_rows", listed[-1], _THREADS, 8 * owned * _THREADS, *args, *sizes)
        for place, (table, count) in enumerate(zip(tables, listed, strict=False)):
            if count:
                teams, slots = _THREADS // table.team, 2 * table.longest_row
                shared_bytes = teams * slots * (4 if sums is None else 8 + sums.itemsize)
                sizes = place * self._rows, count, slots.bit_length() - 1
                self._launch("hash_rows", cdiv(count, teams), table.team, shared_bytes, *args, *sizes)

    def _survey(self, matrix: Csr, b_starts: Tensor | None) -> None:
        rows, entries = matrix.starts.shape[0] - 1, matrix.columns.shape[0]
        team, longest = 8 if entries <= 24 * rows else 32, (each.longest_row for each in _COUNTING)
        self._launch(
            "survey_rows", cdiv(rows * team, _THREADS), team, 0, *matrix[:2], rows, matrix.width, entries,
            self._tallies, b_starts, self._b.width, self.starts, self._lists, *longest,
        )  # fmt: skip

    def _converted(self, matrix: Csr) -> Csr:
        starts, columns = (each.to(self._index).contiguous() for each in matrix[:2])
        return Csr(starts, columns, matrix.values.to(self._sum).contiguous(), matrix.width)

    def _launch(self, name: str, blocks: int, team: int, shared_bytes: int, *args: Argument) -> None:
        constants: dict[str, Constant] = {"Index": self._index, "Sum": self._sum, "TEAM": team, "BINS": _BINS}
        _SOURCE.launch(name, blocks, _THREADS, *args, shared_bytes=shared_bytes, **constants)

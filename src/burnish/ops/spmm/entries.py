"""Reads a sparse tensor of any layout as a list of entries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_floats

SIDE_LIMIT, ENTRY_LIMIT = 2**30, 2**31
"""Below these, the kernels' indices fit 32 bits."""


def require_matrix(matrix: Tensor, name: str) -> None:
    if not isinstance(matrix, Tensor):
        raise BurnishError(f"{name} is a {type(matrix).__name__}, and must be a sparse torch.Tensor.")
    if matrix.layout == torch.strided:
        raise BurnishError(f"{name} is dense. Convert it with .to_sparse_csr(), or multiply with torch.matmul.")
    if matrix.dim() != 2 or matrix.dense_dim():
        raise BurnishError(
            f"{name} has shape {list(matrix.shape)} with {matrix.sparse_dim()} sparse dimensions, "
            "and must have two dimensions, both sparse."
        )
    require_floats(**{name: matrix})


@dataclass(frozen=True)
class Entries:
    """`rows` and `columns` are int64. All three tensors are [entries]."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    @classmethod
    def of(cls, matrix: Tensor, name: str = "matrix") -> "Entries":
        """Gradients flow back to the matrix. Nothing here checks the indices."""
        require_matrix(matrix, name)
        listed = matrix.to_sparse_coo().coalesce()
        rows, columns = listed.indices().long()
        return cls(rows, columns, listed.values(), (matrix.shape[0], matrix.shape[1]))

    def __len__(self) -> int:
        return len(self.values)

    def checked(self, name: str = "matrix") -> "Entries":
        """PyTorch does not check a sparse tensor's indices unless it is asked to. This waits for the device."""
        if max(self.shape) >= SIDE_LIMIT or len(self) >= ENTRY_LIMIT:
            raise BurnishError(
                f"{name} has shape {list(self.shape)} and {len(self)} entries. Its sides must be under 2^30, and its "
                "entries under 2^31."
            )
        rows, columns = self.rows, self.columns
        is_outside = (rows < 0) | (rows >= self.shape[0]) | (columns < 0) | (columns >= self.shape[1])
        if is_outside.any():
            place = int(rows[is_outside][0]), int(columns[is_outside][0])
            raise BurnishError(f"{name} has an entry at {place}, outside its shape of {list(self.shape)}.")
        return self

    def in_order(self) -> "Entries":
        """By row and then by column, with repeated places summed. CSR from SciPy often is not."""
        keys = self.rows * self.shape[1] + self.columns
        if (keys[1:] > keys[:-1]).all():
            return self
        keys, places = keys.unique(return_inverse=True)
        values = self.values.new_zeros(len(keys)).index_add_(0, places, self.values)
        return Entries(keys // self.shape[1], keys % self.shape[1], values, self.shape)

    def transposed(self) -> "Entries":
        """In order, if these are."""
        rows, order = self.columns.sort(stable=True)
        return Entries(rows, self.rows[order], self.values[order], (self.shape[1], self.shape[0]))

    def equals(self, other: "Entries") -> bool:
        pairs = (self.rows, other.rows), (self.columns, other.columns), (self.values, other.values)
        return self.shape == other.shape and all(torch.equal(*pair) for pair in pairs)

    def row_starts(self) -> Tensor:
        """[rows + 1], for entries that are in order."""
        return torch.searchsorted(self.rows.contiguous(), torch.arange(self.shape[0] + 1, device=self.rows.device))

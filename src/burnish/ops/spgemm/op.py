"""The function that users call."""

import functools

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dtype
from burnish.ops.dispatch import device_objection
from burnish.ops.spgemm import launch, reference
from burnish.ops.spgemm.launch import Csr
from burnish.ops.spmm.entries import ENTRY_LIMIT, SIDE_LIMIT, Entries, require_matrix


def spgemm(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for two sparse matrices of any layouts and one dtype, as CSR with sorted int64 indices.

    An entry whose products cancel is kept, as a zero. It waits for the device, and has no backward.

    >>> a = torch.tensor([[0.0, 2.0], [3.0, 0.0]]).to_sparse()
    >>> burnish.ops.spgemm(a, a).to_dense().tolist()
    [[6.0, 0.0], [0.0, 6.0]]
    """
    try:
        _check(a, b)
        if _has_kernels(a.device) and a._nnz() and b._nnz():
            with torch.cuda.device(a.device if a.is_cuda else -1):
                parts = _by_kernels(a, b)
        else:
            parts = reference.spgemm(_tidied(a, "a"), _tidied(b, "b"))
    except BurnishError as error:
        raise BurnishError(f"spgemm: {error}") from None
    return torch.sparse_csr_tensor(*parts, (a.shape[0], b.shape[1]), check_invariants=False)


def _check(a: Tensor, b: Tensor) -> None:
    require_matrix(a, "a")
    require_matrix(b, "b")
    require_dtype([a.dtype], b=b)
    if a.shape[1] != b.shape[0]:
        raise BurnishError(f"a has {a.shape[1]} columns and b has {b.shape[0]} rows, which must be equal.")
    if a.device != b.device:
        raise BurnishError(f"a is on {a.device} and b on {b.device}. Move one of them.")
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        raise BurnishError("there is no backward. Detach a and b.")


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    return device_objection(device) is None


def _by_kernels(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """CSR is read where it lies, and checked on the way. Whatever fails that is tidied first, or refused."""
    parts = launch.spgemm(left := _as_csr(a, "a"), left if b is a else _as_csr(b, "b"))
    parts = parts or launch.spgemm(Csr.of(_tidied(a, "a")), Csr.of(_tidied(b, "b")))
    assert parts is not None
    return parts


def _as_csr(matrix: Tensor, name: str) -> Csr:
    if matrix.layout == torch.sparse_csr and 0 < min(matrix.shape) <= max(matrix.shape) < SIDE_LIMIT:
        starts, columns, values = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        is_whole = starts.shape == (matrix.shape[0] + 1,) and columns.shape == values.shape
        if is_whole and starts.dtype == columns.dtype and columns.shape[0] < ENTRY_LIMIT:
            return Csr(starts, columns, values, matrix.shape[1])
    return Csr.of(_tidied(matrix, name))


def _tidied(matrix: Tensor, name: str) -> Entries:
    return Entries.of(matrix, name).checked(name).in_order()

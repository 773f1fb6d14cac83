"""Copies a transposed operand in tiles. PyTorch's copy reads it an element at a time, each from another line."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.codegen.sizes import cdiv

_SIDE = tl.constexpr(64)  # a whole cache line of a 16-bit type


@triton.jit
def copy_transposed(source_ptr, out_ptr, rows, columns, column_stride):
    across = tl.cdiv(columns, _SIDE)
    row = (tl.program_id(0) // across).to(tl.int64) * _SIDE + tl.arange(0, _SIDE)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * _SIDE + tl.arange(0, _SIDE)[None, :]
    exists = (row < rows) & (column < columns)
    tl.store(out_ptr + row * columns + column, tl.load(source_ptr + row + column * column_stride, exists), exists)


def contiguous_copy(matrix: Tensor) -> Tensor:
    if matrix.stride(0) != 1 or min(matrix.shape) < _SIDE.value:
        return matrix.clone(memory_format=torch.contiguous_format)
    out, (rows, columns) = matrix.new_empty(matrix.shape), matrix.shape
    copy_transposed[(cdiv(rows, _SIDE.value) * cdiv(columns, _SIDE.value),)](
        matrix, out, rows, columns, matrix.stride(1)
    )
    return out

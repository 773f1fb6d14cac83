"""The declaration, and the functions that users call."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_floats
from burnish.ops.declaration import FLOATS, Op, Peer, moved_bytes
from burnish.ops.gather_scatter.op import gather_scatter
from burnish.ops.registration import register
from burnish.ops.spmm import reference
from burnish.ops.spmm.cases import CASES
from burnish.ops.spmm.entries import Entries
from burnish.ops.spmm.launch import LIMITS, SLABS
from burnish.ops.spmm.layout import Layout
from burnish.ops.spmm.plan import SparsePlan, layouts_of

_PARTS = len(Layout._fields)


def spmm(matrix: Tensor | SparsePlan, x: Tensor) -> Tensor:
    """matrix @ x, for x [..., columns, channels], in the dtype of `x`.

    A sparse tensor of any layout runs as `gather_scatter`, and gets a gradient. For many products with one constant
    matrix, make a `SparsePlan` of it.

    >>> plan = burnish.ops.SparsePlan(torch.tensor([[0.0, 2.0], [3.0, 0.0]]).to_sparse(), channels=2)
    >>> burnish.ops.spmm(plan, torch.tensor([[1.0, 10.0], [2.0, 20.0]])).tolist()
    [[4.0, 40.0], [3.0, 30.0]]
    """
    operand = _operand("spmm", matrix, x, "[..., columns, channels]", -2)
    return _multiply(operand, x)


def spmv(matrix: Tensor | SparsePlan, x: Tensor) -> Tensor:
    """matrix @ x for each vector of x [..., columns]. It is `spmm` with one channel.

    >>> burnish.ops.spmv(torch.tensor([[0.0, 2.0], [3.0, 0.0]]).to_sparse(), torch.tensor([1.0, 2.0]))
    tensor([4., 3.])
    """
    operand = _operand("spmv", matrix, x, "[..., columns]", -1)
    return _multiply(operand, x.unsqueeze(-1)).squeeze(-1)


def _operand(name: str, matrix: Tensor | SparsePlan, x: Tensor, meaning: str, dim: int) -> Entries | SparsePlan:
    try:
        operand = matrix if isinstance(matrix, SparsePlan) else Entries.of(matrix)
        if x.layout != torch.strided:
            raise BurnishError("x is sparse, and must be dense. spgemm multiplies two sparse matrices.")
        require_floats(x=x)
        if x.dim() < -dim or x.shape[dim] != operand.shape[1]:
            raise BurnishError(f"x has shape {list(x.shape)}, and must have {meaning} with {operand.shape[1]} columns.")
        device = next(matrix.buffers()).device if isinstance(matrix, SparsePlan) else matrix.device
        if device != x.device:
            raise BurnishError(f"matrix is on {device} and x on {x.device}. Move one of them.")
    except BurnishError as error:
        raise BurnishError(f"{name}: {error}") from None
    return operand


def _multiply(matrix: Entries | SparsePlan, x: Tensor) -> Tensor:
    (*batch, columns, channels), rows = x.shape, matrix.shape[0]
    if isinstance(matrix, Entries):
        features = x.movedim(-2, 0).flatten(1)
        out = gather_scatter(features, matrix.columns, matrix.rows, matrix.values, size=rows)
        return out.view(rows, *batch, channels).movedim(0, -2)
    layouts = layouts_of(matrix)
    if layouts["back_values"] is None and x.requires_grad and torch.is_grad_enabled():
        raise BurnishError("x requires a gradient, and the plan was made with backward=False. Change one of them.")
    (out,) = _OP(x.reshape(math.prod(batch), columns, channels), rows, *layouts.values())
    return out.view(*batch, rows, channels)


def _check(x: Tensor, rows: int, values: Tensor, *_: Any) -> None:
    require_floats(x=x, values=values)
    require_dimensions("[batch, columns, channels]", x=x)


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """Each direction reads its own layout, and the backward does not read `x`."""
    moved = moved_bytes(args[: 2 + _PARTS], outputs, False)
    if backward:
        moved += moved_bytes([args[0], *args[2 + _PARTS :]], outputs, False)
    return Cost(moved, 0, outputs[0].dtype)


def _cusparse() -> Callable[..., Tensor]:
    """On CSR with 32-bit indices, which is made once, outside the timing."""

    @functools.lru_cache(1)
    def as_csr(rows: int, columns: int, *layout: Any) -> Tensor:
        indices = torch.stack(reference.coordinates(Layout(*layout), rows))
        is_entry, shape = indices[0] < rows, (rows, columns)
        listed = torch.sparse_coo_tensor(indices[:, is_entry], layout[0].flatten()[is_entry], shape)
        csr = listed.to_sparse_csr()
        return torch.sparse_csr_tensor(csr.crow_indices().int(), csr.col_indices().int(), csr.values(), shape)

    def multiply(x: Tensor, rows: int, *layouts: Any) -> Tensor:
        matrix = as_csr(rows, x.shape[1], *layouts[:_PARTS])
        products = [(matrix @ each.squeeze(1)).view(rows, -1) for each in x]
        return products[0][None] if len(x) == 1 else torch.stack(products)

    return multiply


_KERNELS = [each.kernel for each in SLABS]
_OP = register(
    Op(
        reference.spmm,
        check=_check,
        outputs=lambda x, rows, *_: [x.new_empty(x.shape[0], rows, x.shape[2])],
        kernels=_KERNELS,
        choose=lambda *_: _KERNELS[0],
        cases=CASES,
        cost=_cost,
        peers=[Peer("torch", _cusparse, "cuSPARSE")],
        dtypes=[*FLOATS, torch.float64],
        no_gradient=["values", "back_values"],
        limits=LIMITS,
        cards=["H100", "H200"],
    )
)

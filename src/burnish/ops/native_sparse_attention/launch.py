"""Runs the branches and applies their gates. The kernels differ in the forward of the selected blocks alone."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.codegen.sizes import cdiv, padded
from burnish.ops.attention.declaring import declines_wide_heads
from burnish.ops.attention.reference import scale_of
from burnish.ops.attention.tiles import load_rows
from burnish.ops.declaration import Kernel
from burnish.ops.native_sparse_attention import band, pieces
from burnish.ops.native_sparse_attention.pieces import MOST_KEYS, Branch
from burnish.ops.native_sparse_attention.reference import block_means
from burnish.ops.sparse_attention.launch import attend

_ROWS = 16  # of the two pointwise kernels: 16 values a thread at 128 channels


@triton.jit(do_not_specialize=["count", "branches"])
def mix_branches(
    outs_ptr, gates_ptr, out_ptr, count, branches, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
):
    """out [count, DIM] from outs [branches, count, DIM] and gates [branches, count]."""
    rows, cols = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    out, places = tl.zeros([ROWS, PADDED], tl.float32), rows
    for _ in range(branches):
        gate = tl.load(gates_ptr + places, rows < count, 0.0)
        out += gate[:, None] * load_rows(outs_ptr + places * DIM, rows < count, cols, DIM)
        places += count
    tl.store(out_ptr + rows[:, None] * DIM + cols, out, (rows < count)[:, None] & (cols < DIM))


@triton.jit(do_not_specialize=["count"])
def project_branch(out_ptr, dout_ptr, delta_ptr, count, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """delta [count], each row's product of out and dout. It is also the gate's gradient."""
    rows, cols = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    out = load_rows(out_ptr + rows * DIM, rows < count, cols, DIM)
    dout = load_rows(dout_ptr + rows * DIM, rows < count, cols, DIM)
    tl.store(delta_ptr + rows, tl.sum(out * dout, 1), rows < count)


def _branches(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, g_cmp: Tensor | None, g_slc: Tensor | None,
    g_swa: Tensor | None, block_size: int, window_size: int,
) -> list[tuple[Branch, Tensor | None]]:  # fmt: skip
    """With their gates, in the order of those."""
    tokens, k, v = q.shape[1], k.contiguous(), v.contiguous()
    found = [(Branch(k, v, 1, tokens, block_size, indices), g_slc)]
    if g_cmp is not None:
        k_means, v_means = (block_means(each, block_size).to(each.dtype).contiguous() for each in (k, v))
        found.insert(0, (Branch(k_means, v_means, block_size, tokens, block_size), g_cmp))
    if g_swa is not None:
        found.append((Branch(k, v, 1, min(window_size, tokens), block_size), g_swa))
    return found


def _gate(gate: Tensor | None, q: Tensor) -> Tensor:
    return q.new_ones(q.shape[:3], dtype=torch.float32) if gate is None else gate.float().contiguous()


def _saved(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, g_cmp: Tensor | None, g_slc: Tensor | None,
    g_swa: Tensor | None, *_: Any, dtype: torch.dtype = torch.float32,
) -> list[Tensor]:  # fmt: skip
    """Each branch's output and lse. A rounded output would spoil the gradient of a query that has few keys."""
    branches = 1 + (g_cmp is not None) + (g_swa is not None)
    return [q.new_empty((branches, *q.shape), dtype=dtype), q.new_empty((branches, *q.shape[:3]), dtype=torch.float32)]


def _forward(order: str, saves: bool, q: Tensor, *rest: Any) -> list[Tensor]:
    q, scale = q.contiguous(), scale_of(q, rest[-1])
    branches = _branches(q, *rest[:-1])
    outs, lses = _saved(q, *rest, dtype=torch.float32 if saves else q.dtype)
    for (branch, _), out, lse in zip(branches, outs, lses, strict=True):
        if branch.lists is None:
            band.forward(out, lse, q, branch.k, branch.v, branch.stride, branch.window, scale)
        elif order == "key-major":
            pieces.forward(out, lse, q, branch, scale)
        else:
            listed = branch.k, branch.v, branch.lists, branch.block_size
            attend(order == "shared", out, lse, q, *listed, True, scale, true_mean=True)
    if not saves and all(gate is None for _, gate in branches):
        return [outs[0]]
    out, count, dim = q.new_empty(q.shape), lses[0].numel(), q.shape[3]
    gates = torch.stack([_gate(gate, q) for _, gate in branches])
    mix_branches[(cdiv(count, _ROWS),)](outs, gates, out, count, len(branches), dim, padded(dim), _ROWS)
    return [out, outs, lses] if saves else [out]


def _backward(grads: Sequence[Tensor], kept: Sequence[Tensor], q: Tensor, *rest: Any) -> list[Tensor | None]:
    q, dout, scale, dim = q.contiguous(), grads[0].contiguous(), scale_of(q, rest[-1]), q.shape[3]
    dq, dk, dv = (q.new_zeros(each.shape, dtype=torch.float32) for each in (q, *rest[:2]))
    dgates = []
    for (branch, gate), out, lse in zip(_branches(q, *rest[:-1]), *(each.contiguous() for each in kept), strict=True):
        delta = torch.empty_like(lse)
        project_branch[(cdiv(lse.numel(), _ROWS),)](out, dout, delta, lse.numel(), dim, padded(dim), _ROWS)
        dgates.append(None if gate is None else delta.to(gate.dtype))
        own_dk, own_dv = (dk, dv) if branch.stride == 1 else (dk.new_zeros(branch.k.shape) for _ in range(2))
        pieces.backward(dq, own_dk, own_dv, q, branch, scale, dout, lse, delta, _gate(gate, q))
        if branch.stride > 1:
            whole = q.shape[1] // branch.stride
            for total, means in ((dk, own_dk), (dv, own_dv)):
                blocks = total[:, : whole * branch.stride].unflatten(1, (whole, branch.stride))
                blocks += means[:, :whole, None] / branch.stride
    return [*(each.to(q.dtype) for each in (dq, dk, dv)), *dgates]


def _declines(q: Tensor, *rest: Any) -> str | None:
    if (block_size := rest[-3]) not in (16, 32) and block_size % MOST_KEYS:
        return f"block_size is {block_size}, and the kernels take 16, 32 and multiples of {MOST_KEYS}"
    return declines_wide_heads(q)


KERNELS = {
    order: Kernel(order, partial(_forward, order), _backward, _saved, _declines)
    for order in ("key-major", "shared", "one-query")
}
"""By the order in which they take the selected blocks. The last two are those of `sparse_attention`."""

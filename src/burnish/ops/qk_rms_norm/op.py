"""The declarations of one rank's work, and the function that joins the ranks."""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_floats, require_shape
from burnish.ops.declaration import Kernel, Op, memory_bound
from burnish.ops.dispatch import AUTO
from burnish.ops.qk_rms_norm import reference, rows
from burnish.ops.qk_rms_norm.cases import NORM_CASES, SUMS_CASES
from burnish.ops.registration import register


def qk_rms_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float = 1e-6,
    group: "dist.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """RMSNorm of `q` [..., q_width] and of `k` [..., k_width], over the channels that all ranks of `group` hold.

    Each rank gives the same tokens and its own channels, with their weights. Widths may differ between ranks. The
    forward and the backward each make one all-reduce, of two numbers a token. None stands for the default group, or
    for this process alone if there is no such group.

    >>> q, k = torch.tensor([[1.0, 7.0]]), torch.tensor([[-3.0]])
    >>> burnish.ops.qk_rms_norm(q, k, torch.ones(2), torch.ones(1))
    (tensor([[0.2000, 1.4000]]), tensor([[-1.0000]]))
    """
    ranks = dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1
    if ranks < 1:
        raise BurnishError("qk_rms_norm: this rank is not in the group.")
    if ranks == 1:
        q, k, _ = _NORM(q, k, q_weight, k_weight, eps, None)
    else:
        q, k = _AcrossRanks.apply(q, k, q_weight, k_weight, eps, group)
    return q, k


def qk_sums(
    q: Tensor, k: Tensor, q_weight: Tensor | None = None, k_weight: Tensor | None = None,
    q_grad: Tensor | None = None, k_grad: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """What a rank adds to an all-reduce of `qk_rms_norm`: float32 [tokens + 1, 2], with a column for `q` and for `k`.

    A token's row has its sums of x², or with the weights and the outputs' gradients, of x * weight * gradient. The
    last row has the widths, so that the same all-reduce counts the channels.

    >>> burnish.ops.qk_sums(torch.tensor([[1.0, 7.0]]), torch.tensor([[-3.0]])).tolist()
    [[50.0, 9.0], [2.0, 1.0]]
    """
    return _SUMS(q, k, q_weight, k_weight, q_grad, k_grad)[0]


class _AcrossRanks(torch.autograd.Function):
    """Left to autograd, the gradient of `q` would be two rounded tensors and a pass to add them."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, group: Any) -> Any:
        totals = qk_sums(q, k)
        dist.all_reduce(totals, group=group)
        ctx.save_for_backward(q, k, q_weight, k_weight, totals)
        ctx.eps, ctx.group = eps, group
        return tuple(_NORM(q, k, q_weight, k_weight, eps, totals)[:2])

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> Any:
        q, k, q_weight, k_weight, totals = ctx.saved_tensors
        factors_grad = qk_sums(q, k, q_weight, k_weight, q_grad, k_grad)
        dist.all_reduce(factors_grad, group=ctx.group)
        grads = [q_grad, k_grad, factors_grad[:-1].view(*q.shape[:-1], 2)]
        return *_NORM.backward(grads, [], q, k, q_weight, k_weight, ctx.eps, totals, AUTO, False), None, None


def _check_sides(q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None) -> None:
    require_floats(q=q, k=k, q_weight=q_weight, k_weight=k_weight)
    if not q.dim() or not k.dim() or q.shape[:-1] != k.shape[:-1]:
        raise BurnishError(
            f"q has shape {list(q.shape)} and k {list(k.shape)}. They must be [..., width], with the same tokens."
        )
    require_shape("[q's width]", q.shape[-1:], q_weight=q_weight)
    require_shape("[k's width]", k.shape[-1:], k_weight=k_weight)


def _check_norm(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, totals: Tensor | None) -> None:
    _check_sides(q, k, q_weight, k_weight)
    require_floats(totals=totals)
    require_shape("[tokens + 1, 2]", (math.prod(q.shape[:-1]) + 1, 2), totals=totals)


def _check_sums(q: Tensor, k: Tensor, *others: Tensor | None) -> None:
    q_weight, k_weight, q_grad, k_grad = others
    _check_sides(q, k, q_weight, k_weight)
    if len({each is None for each in others}) > 1:
        raise BurnishError("Give both weights and both gradients, or none of them.")
    require_floats(q_grad=q_grad, k_grad=k_grad)
    require_shape("that of q", q.shape, q_grad=q_grad)
    require_shape("that of k", k.shape, k_grad=k_grad)


def _declines(q: Tensor, k: Tensor, *_: Any) -> str | None:
    too_wide = max(q.shape[-1], k.shape[-1]) > rows.MOST_WIDTH
    return f"a rank has over {rows.MOST_WIDTH} channels of q or k" if too_wide else None


_LIMITS = f"{rows.MOST_WIDTH} channels a rank"
_NORMS = {
    warps: Kernel(f"rows-w{warps}", partial(rows.forward, warps), partial(rows.backward, warps), declines=_declines)
    for warps in (4, 8)
}
_SUMMERS = {warps: Kernel(f"rows-w{warps}", partial(rows.sums, warps), declines=_declines) for warps in (4, 8)}
_NORM = register(
    Op(
        reference.qk_rms_norm,
        check=_check_norm,
        outputs=rows.normalized,
        kernels=list(_NORMS.values()),
        choose=lambda *_: _NORMS[4],
        cases=NORM_CASES,
        cost=memory_bound,
        differentiable_outputs=3,
        no_gradient=["totals"],
        limits=_LIMITS,
        cards=["H100", "H200"],
    )
)
_SUMS = register(
    Op(
        reference.qk_sums,
        check=_check_sums,
        outputs=rows.summed,
        kernels=list(_SUMMERS.values()),
        choose=lambda *_: _SUMMERS[4],
        cases=SUMS_CASES,
        cost=memory_bound,
        limits=_LIMITS,
        cards=["H100", "H200"],
    )
)

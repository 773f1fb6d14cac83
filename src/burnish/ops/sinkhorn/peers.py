"""What the kernels are timed beside: POT and flash-sinkhorn, set to run the same iterations."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from burnish.ops.declaration import Peer
from burnish.ops.sinkhorn.reference import Optimal, dual_solution


def import_pot() -> ModuleType:
    """Its first call would start every array library that is installed, and JAX takes three quarters of a card."""
    for library in ("JAX", "CUPY", "TENSORFLOW"):
        os.environ.setdefault(f"POT_BACKEND_DISABLE_{library}", "1")
    return import_module("ot")


def _pot() -> Callable[..., Any]:
    """Its backward would keep every iteration's matrices, so its plan is given the implicit gradient in PyTorch."""
    ot = import_pot()

    def one(M: Tensor, a: Tensor, b: Tensor, reg: float, iterations: int, threshold: float) -> Sequence[Any]:
        plan, log = ot.sinkhorn(a[0], b[0], M[0], reg, "sinkhorn_log", iterations, threshold, log=True, warn=False)
        return plan[None], log["log_u"][None], log["log_v"][None], log["niter"]

    def many(M: Tensor, a: Tensor, b: Tensor, reg: float, iterations: int, threshold: float) -> Sequence[Any]:
        """Its batched solver starts with the other side, so the problem is transposed."""
        found = ot.batch.bregman_log_projection_batch((M / -reg).mT, b, a, max_iter=iterations, tol=threshold)
        return found["T"].mT, *reversed(found["potentials"]), found["n_iters"]

    def call(M: Tensor, a: Tensor, b: Tensor, reg: float, iterations: int, threshold: float, _: None) -> Any:
        settings = reg, iterations, threshold
        plan, u, v, last = (one if len(M) == 1 else many)(M.detach(), a.detach(), b.detach(), *settings)
        error, count = (plan.sum(1) - b.detach()).norm(dim=1), torch.full((len(M),), last + 1, device=M.device)
        return Optimal.apply(plan, M, a, b, *settings), u, v, error, count

    return call


def _flash_sinkhorn(allow_tf32: bool) -> Callable[..., Any]:
    """Its alternating solver starts with the other cloud, so the two are swapped.

    It does not measure its marginal error, which takes half an iteration more. That output is zero.
    """
    package = import_module("flash_sinkhorn")

    def call(x: Tensor, y: Tensor, a: Tensor, b: Tensor, reg: float, iterations: int, *_: Any) -> Any:
        loss = package.SamplesLoss(
            backend="alternating", use_epsilon_scaling=False, eps=reg, n_iters=iterations, allow_tf32=allow_tf32,
            debias=False, half_cost=False, normalize=False, potentials=not torch.is_grad_enabled(),
        )  # fmt: skip
        found = list(map(loss, b, y, a, x))
        # A call gives either the potentials or the value, whose backward keeps them after the clouds and weights.
        pairs = found if loss.potentials else [each.grad_fn.saved_tensors[4:6] for each in found]
        raw_g, raw_f = map(torch.stack, zip(*pairs, strict=True))
        value, f, g = dual_solution(raw_f, raw_g, a.detach(), b.detach())
        if not loss.potentials:  # the constant that moved between the potentials moves between these gradients too
            excess = a.sum(1) - b.sum(1)
            value = torch.stack(found) + (f[:, 0] - raw_f[:, 0]) * (excess - excess.detach())
        return value, f, g, x.new_zeros(len(x)), torch.full((len(x),), iterations, device=x.device)

    return call


MATRIX_PEERS = [Peer("ot", _pot, "POT")]
POINT_PEERS = [
    Peer("flash_sinkhorn", partial(_flash_sinkhorn, False), "flash-sinkhorn"),
    Peer("flash_sinkhorn", partial(_flash_sinkhorn, True), "flash-sinkhorn, TF32"),
]

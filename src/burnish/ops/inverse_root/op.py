"""The declaration with its cases, and the function that users call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dtype
from burnish.ops.declaration import Case, Kernel, Lossy, Op, Peer, Sampler, moved_bytes
from burnish.ops.dispatch import first_willing
from burnish.ops.inverse_root import halves, reference
from burnish.ops.inverse_root.iterations import METHODS, MOST_DEGREE, chebyshev_series, count_products
from burnish.ops.inverse_root.reference import least_eigenvalue
from burnish.ops.registration import register
from burnish.ops.symmetric.launch import MOST_SIDE

_KERNELS = [Kernel(each.name, partial(halves.forward, each), declines=each.declines) for each in halves.TILINGS]


def inverse_root(
    a: Tensor, root: int = 4, method: str = "coupled_newton", damping: float = 1e-6, eps: float = 1e-30,
    tolerance: float = 1e-5,
) -> Tensor:  # fmt: skip
    """(A + (damping * |A| + eps) I)^(-1/root), where A is the symmetric part of `a` and |A| its Frobenius norm.

    a: [..., n, n], fp32 or fp64, positive semidefinite. An eigenvalue below -damping / 2 * |A| gives a wrong result,
        and soon below that one that is not finite
    method: "coupled_newton"; "newton_db", for a root of 2, 4, 8, ...; or "chebyshev", for a large damping
    tolerance: the relative error of any eigenvalue of the result, apart from rounding. It and the damping set the
        number of products

    >>> burnish.ops.inverse_root(torch.tensor([[16.0, 0.0], [0.0, 81.0]])).diagonal()
    tensor([0.5000, 0.3333])
    """
    return _OP(a, root, method, damping, eps, tolerance)[0]


def check_settings(root: int, method: str, damping: float, eps: float, tolerance: float) -> None:
    if method not in METHODS:
        raise BurnishError(f"method is {method!r}, and must be one of {', '.join(map(repr, METHODS))}.")
    if root < 1:
        raise BurnishError(f"root is {root}, and must be positive.")
    if method == "newton_db" and (root == 1 or root.bit_count() != 1):
        raise BurnishError(f"root is {root}, and newton_db takes only 2, 4, 8 and so on. Use coupled_newton.")
    for name, value, least in (("damping", damping, 1e-14), ("tolerance", tolerance, 1e-14), ("eps", eps, 1e-37)):
        if not least <= value <= 1:
            raise BurnishError(f"{name} is {value}, and must be from {least} to 1.")
    if method == "chebyshev" and len(chebyshev_series(root, least_eigenvalue(damping), tolerance)) > MOST_DEGREE + 1:
        raise BurnishError(
            f"chebyshev needs over {MOST_DEGREE} products for a damping of {damping} and a tolerance of {tolerance}. "
            "Raise either, or use coupled_newton."
        )


def _check(a: Tensor, *settings: Any) -> None:
    require_dtype([torch.float32, torch.float64], a=a)
    if a.dim() < 2 or a.shape[-2] != a.shape[-1]:
        raise BurnishError(f"a has shape {list(a.shape)}, and must have [..., n, n].")
    check_settings(*settings)


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """A symmetric product counts half."""
    a, root, method, damping, _, tolerance = args
    symmetric, whole = count_products(method, root, least_eigenvalue(damping), tolerance)
    return Cost(moved_bytes(args, outputs, backward), (symmetric + 2 * whole) * a.numel() * a.shape[-1], a.dtype)


def _factors(batch: int, size: int, decades: float, **rest: Any) -> Callable[[Sampler], dict[str, Any]]:
    """Their eigenvalues fall over about so many decades. The first is zero, and its root no larger than the others'."""

    def draw(sample: Sampler) -> dict[str, Any]:
        g = sample.normal(batch, size, size) * torch.logspace(0, -decades / 2, size, device=sample.device)
        g[: batch > 1] = 0
        return {"a": (g @ g.mT * (1e-3 / max(size, 1))).mT, "eps": 1e-8} | rest

    return draw


_OP = register(
    Op(
        reference.inverse_root,
        check=_check,
        outputs=lambda a, *_: [a.new_empty(a.shape)],
        kernels=_KERNELS,
        choose=first_willing(_KERNELS),
        cases={
            "square_root": Case(_factors(1, 20, 3, root=2, damping=1e-2, tolerance=0.1)),
            "fourth_root": Case(_factors(2, 33, 3, damping=1e-3, tolerance=1e-2)),
            "newton_db": Case(_factors(1, 17, 3, method="newton_db", damping=1e-3, tolerance=1e-2)),
            "chebyshev": Case(_factors(1, 24, 3, method="chebyshev", damping=2e-2, tolerance=1e-2)),
            "no_rows": Case(_factors(2, 0, 1)),
            "blocks_1024": Case(_factors(32, 1024, 3), "model"),
            "blocks_2048": Case(_factors(8, 2048, 3), "model"),
            "newton_db_1024": Case(_factors(32, 1024, 3, method="newton_db"), "model"),
            "blocks_256": Case(_factors(256, 256, 3), "model", batched=("a",)),
            "too_large": Case(lambda sample: {"a": sample.normal(1, 1).expand(MOST_SIDE + 1, MOST_SIDE + 1)}, "beyond"),
        },
        cost=_cost,
        peers=[Peer("torch", lambda: reference.by_eigenvalues, "eigh")],
        dtypes=[torch.float32],
        compilable=False,
        lossy=Lossy("iterates to a tolerance", reference.by_eigenvalues),
        limits="n ≤ 2^23",
        cards=["H100", "H200"],
    )
)

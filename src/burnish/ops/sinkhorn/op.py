"""The two declarations. What users call is in `calls.py`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_shape
from burnish.ops.declaration import Op, moved_bytes
from burnish.ops.dispatch import first_willing
from burnish.ops.registration import register
from burnish.ops.sinkhorn import matrix, points, reference
from burnish.ops.sinkhorn.cases import MATRIX_CASES, POINT_CASES
from burnish.ops.sinkhorn.peers import MATRIX_PEERS, POINT_PEERS

_DTYPES = (torch.float32, torch.float64)


def _check_problem(
    like: Tensor, n: int, m: int, a: Tensor, b: Tensor, reg: float, iterations: int, _: float, start: Tensor | None
) -> None:
    require_dtype([like.dtype], a=a, b=b, warmstart=start)
    require_shape("[batch, n]", (like.shape[0], n), a=a, warmstart=start)
    require_shape("[batch, m]", (like.shape[0], m), b=b)
    if n == 0 or m == 0:
        raise BurnishError(f"there are {n} sources and {m} targets, and each side needs one at least.")
    if not 0 < reg < torch.inf:
        raise BurnishError(f"reg is {reg}, and must be positive and finite.")
    if iterations < 1:
        raise BurnishError(f"numItermax is {iterations}, and must be 1 at least.")


def _check_matrix(M: Tensor, *rest: Any) -> None:
    require_dtype(_DTYPES, M=M)
    require_dimensions("[batch, n, m]", M=M)
    _check_problem(M, M.shape[1], M.shape[2], *rest)


def _check_points(x: Tensor, y: Tensor, *rest: Any) -> None:
    require_dtype(_DTYPES, x=x)
    require_dtype([x.dtype], y=y)
    require_dimensions("[batch, points, dim]", x=x, y=y)
    require_shape("the batch and dim of x", (x.shape[0], y.shape[1], x.shape[2]), y=y)
    _check_problem(x, x.shape[1], y.shape[1], *rest)


def _outputs(shape: Sequence[int], a: Tensor, b: Tensor) -> list[Tensor]:
    floats = [a.new_empty(each) for each in (shape, a.shape, b.shape, a.shape[:1])]
    return [*floats, a.new_empty(a.shape[:1], dtype=torch.int64)]


def _canonical(args: Sequence[Any], outputs: Sequence[Tensor]) -> list[Tensor]:
    """A constant may move between the potentials, so their sums are compared. The error counts beside a mass of 1."""
    result, rows, columns, error, count = outputs
    return [result, rows + columns[:, :1], columns + rows[:, :1], 1 + error, count]


def _matrix_cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """Of a run that does not stop early. Each iteration reads the matrix once, as if no cache held it."""
    M, iterations = args[0], args[4]
    return Cost(moved_bytes(args, outputs, backward) + (1 + backward) * iterations * M.nbytes, 0, M.dtype)


def _points_cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """Of a run that does not stop early. With few channels the exponentials take longer, and they are left out."""
    x, y, iterations = args[0], args[1], args[5]
    products = 2 * iterations + 3 * backward
    return Cost(moved_bytes(args, outputs, backward), products * 2 * x.numel() * y.shape[1], x.dtype)


_declare = partial(
    Op, dtypes=_DTYPES, no_gradient=["start"], keeps_outputs=True, compilable=False, canonical=_canonical, ragged="a"
)

MATRIX = register(
    _declare(
        reference.sinkhorn,
        check=_check_matrix,
        outputs=lambda M, a, b, *_: _outputs(M.shape, a, b),
        kernels=matrix.KERNELS,
        choose=first_willing(matrix.KERNELS),
        cases=MATRIX_CASES,
        cost=_matrix_cost,
        peers=MATRIX_PEERS,
        cards=["H100", "H200"],
    )
)

POINTS = register(
    _declare(
        reference.sinkhorn_points,
        check=_check_points,
        outputs=lambda x, y, a, b, *_: _outputs(x.shape[:1], a, b),
        kernels=points.KERNELS,
        choose=points.choose,
        cases=POINT_CASES,
        cost=_points_cost,
        peers=POINT_PEERS,
        cards=["H100", "H200"],
    )
)

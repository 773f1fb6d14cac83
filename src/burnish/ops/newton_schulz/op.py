"""The declaration with its cases, and the function that users call."""

import importlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.core.tensors import dtype_name
from burnish.ops.arguments import require_floats
from burnish.ops.declaration import Case, Kernel, Op, Peer, Sampler, moved_bytes
from burnish.ops.dispatch import first_willing
from burnish.ops.newton_schulz import gram, reference
from burnish.ops.newton_schulz.reference import COEFFICIENTS
from burnish.ops.registration import register
from burnish.ops.symmetric.launch import MOST_SIDE

_KERNELS = [Kernel(each.name, partial(gram.forward, each), declines=each.declines) for each in gram.TILINGS]


def newton_schulz(
    x: Tensor, coefficients: Sequence[float] = COEFFICIENTS, steps: int = 5, eps: float = 1e-7,
    dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """Moves the singular values of each matrix towards 1, as `torch.optim.Muon` does, and keeps its singular vectors.

    x: [..., rows, cols]. Each matrix is divided by its Frobenius norm, or by `eps` if that is larger
    coefficients: (a, b, c). Each step takes a singular value s to a s + b s^3 + c s^5
    dtype: of the result, if not that of x. The kernels take bf16 and compute in fp16, so fp16 saves them a pass

    >>> values = torch.linalg.svdvals(burnish.ops.newton_schulz(torch.randn(4, 32, 96).bfloat16()).float())
    >>> bool(0.6 < values.min() < values.max() < 1.25)
    True
    """
    return OP(x, list(coefficients), steps, eps, dtype)[0]


def _check(x: Tensor, coefficients: Sequence[float], steps: int, eps: float, dtype: torch.dtype | None) -> None:
    require_floats(x=x)
    if x.dim() < 2:
        raise BurnishError(f"x has shape {list(x.shape)}, and must have [..., rows, cols].")
    if len(coefficients) != 3:
        raise BurnishError(f"there are {len(coefficients)} coefficients, and must be 3.")
    if steps < 0 or not eps >= 0:
        raise BurnishError(f"steps is {steps} and eps {eps}, and neither may be negative.")
    if dtype is not None and not dtype.is_floating_point:
        raise BurnishError(f"dtype is {dtype_name(dtype)}, and must be a floating-point type.")


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """A symmetric product counts half."""
    x, (short, long) = args[0], sorted(args[0].shape[-2:])
    each = sum(short**2 * (3 * long + (4 * length - 3) * short) for length in gram.runs(args[2], short, long))
    return Cost(moved_bytes(args, outputs, backward), x.shape[:-2].numel() * each, x.dtype)


def _load_gram_newton_schulz() -> Callable[..., Any]:
    module = importlib.import_module("gram_newton_schulz")
    made = cache(lambda triple, steps, eps: module.GramNewtonSchulz(eps, ns_coefficients=[list(triple)] * steps))
    return lambda x, coefficients, steps, eps, dtype: made(tuple(coefficients), steps, eps)(x)


def _gradients(*shape: int, decades: float = 0, **rest: Any) -> Callable[[Sampler], dict[str, Any]]:
    """The rows' sizes fall over some decades."""

    def draw(sample: Sampler) -> dict[str, Any]:
        sizes = torch.logspace(0, -decades, shape[-2], device=sample.device)[:, None]
        return {"x": (sample.normal(*shape) * sizes).bfloat16(), "coefficients": list(COEFFICIENTS)} | rest

    return draw


def _strided(sample: Sampler) -> dict[str, Any]:
    arguments = _gradients(2, 1, 19, 51, steps=6)(sample)
    return arguments | {"x": arguments["x"].mT[..., 1:, :]}


OP = register(
    Op(
        reference.newton_schulz,
        check=_check,
        outputs=lambda x, coefficients, steps, eps, dtype: [x.new_empty(x.shape, dtype=dtype)],
        kernels=_KERNELS,
        choose=first_willing(_KERNELS),
        cases={
            "wide": Case(_gradients(2, 24, 70, decades=1, steps=3)),
            "tall_and_strided": Case(_strided),
            "square": Case(_gradients(33, 33)),
            "no_steps": Case(_gradients(9, 5, steps=0)),
            "no_rows": Case(_gradients(2, 0, 8)),
            "down_2048x8192": Case(_gradients(8, 2048, 8192, decades=1), "model", batched=("x",)),
            "up_8192x2048": Case(_gradients(16, 8192, 2048), "model"),
            "square_2048": Case(_gradients(32, 2048, 2048), "model"),
            "keys_512x2048": Case(_gradients(32, 512, 2048), "model"),
            "too_long": Case(_gradients(1, MOST_SIDE + 1), "beyond"),
        },
        cost=_cost,
        peers=[
            Peer("gram_newton_schulz", _load_gram_newton_schulz),
            Peer("torch", lambda: reference.newton_schulz, "batched cuBLAS"),
        ],
        dtypes=[torch.bfloat16],
        limits="sides ≤ 2^23",
        cards=["H100", "H200"],
    )
)

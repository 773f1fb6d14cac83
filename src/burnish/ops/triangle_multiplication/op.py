"""The declaration, and the function that users call."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_floats, require_shape
from burnish.ops.declaration import Op, Peer, moved_bytes
from burnish.ops.dispatch import first_willing
from burnish.ops.registration import register
from burnish.ops.triangle_multiplication import reference
from burnish.ops.triangle_multiplication.cases import CASES
from burnish.ops.triangle_multiplication.launch import TILINGS

_KERNELS = [each.kernel for each in TILINGS]


def triangle_multiplication(
    x: Tensor, direction: str = "outgoing", mask: Tensor | None = None, *,
    p_in_weight: Tensor, g_in_weight: Tensor, p_out_weight: Tensor, g_out_weight: Tensor,
    p_in_bias: Tensor | None = None, g_in_bias: Tensor | None = None,
    p_out_bias: Tensor | None = None, g_out_bias: Tensor | None = None,
    norm_in_weight: Tensor | None = None, norm_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None, norm_out_bias: Tensor | None = None, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    """AlphaFold's triangular multiplicative update, with the names of cuEquivariance. No residual is added.

        z = norm_in(x)
        a, b = the halves of mask * sigmoid(g_in(z)) * p_in(z)
        t[i, j] = sum over k of a[i, k] * b[j, k] if "outgoing", or of a[k, i] * b[k, j] if "incoming"
        out = sigmoid(g_out(z)) * p_out(norm_out(t))

    x: [batch, size, size, channels]; the output has its shape and dtype
    mask: [batch, size, size], of bools or numbers; it gets no gradient
    p_in_weight, g_in_weight: [2 * hidden, channels], with the rows of a first
    p_out_weight: [channels, hidden]
    g_out_weight: [channels, channels]

    The weights of the four linear layers are rounded to the dtype of x.

    >>> p_in, g_in = torch.randn(2, 64, 32)
    >>> p_out, g_out = torch.randn(2, 32, 32)
    >>> weights = dict(p_in_weight=p_in, g_in_weight=g_in, p_out_weight=p_out, g_out_weight=g_out)
    >>> burnish.ops.triangle_multiplication(torch.randn(1, 24, 24, 32), "incoming", **weights).shape
    torch.Size([1, 24, 24, 32])
    """
    weights = p_in_weight, g_in_weight, p_out_weight, g_out_weight
    biases = p_in_bias, g_in_bias, p_out_bias, g_out_bias
    norms = norm_in_weight, norm_in_bias, norm_out_weight, norm_out_bias
    return _OP(x, direction, mask, *weights, *biases, *norms, eps)[0]


def _check(*args: Any) -> None:
    given = _OP.op.named(args)
    x, direction, mask, eps = (given.pop(name) for name in ("x", "direction", "mask", "eps"))
    if direction not in reference.EQUATIONS:
        raise BurnishError(f"direction is {direction!r}, and must be 'outgoing' or 'incoming'.")
    if not eps >= 0:
        raise BurnishError(f"eps is {eps}, and must not be negative.")
    if mask is not None and mask.is_complex():
        raise BurnishError("mask is complex, and must hold bools or real numbers.")
    require_floats(x=x, **given)
    require_dimensions("[batch, size, size, channels]", x=x)
    require_dimensions("[channels, hidden]", p_out_weight=given["p_out_weight"])
    (batch, size, _, channels), hidden = x.shape, given["p_out_weight"].shape[1]
    require_shape("[batch, size, size, channels]", [batch, size, size, channels], x=x)
    require_shape("[batch, size, size]", [batch, size, size], mask=mask)
    sizes = {"channels": channels, "hidden": hidden, "2 * hidden": 2 * hidden}
    for layer, shape in _WEIGHT_SHAPES.items():
        for name, words in {f"{layer}_weight": shape, f"{layer}_bias": shape[:1]}.items():
            require_shape(f"[{', '.join(words)}]", [sizes[word] for word in words], **{name: given[name]})


_WEIGHT_SHAPES = {
    "p_in": ("2 * hidden", "channels"),
    "g_in": ("2 * hidden", "channels"),
    "p_out": ("channels", "hidden"),
    "g_out": ("channels", "channels"),
    "norm_in": ("channels",),
    "norm_out": ("hidden",),
}


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    x, weights = args[0], args[3:7]
    for_each_pair = sum(each.numel() for each in weights) + x.shape[1] * weights[2].shape[1]
    flops = 2 * x.shape[:3].numel() * for_each_pair * (3 if backward else 1)
    return Cost(moved_bytes(args, outputs, backward), flops, x.dtype)


def _load_cuequivariance() -> Callable[..., Any]:
    update = importlib.import_module("cuequivariance_torch").triangle_multiplicative_update
    return lambda *args: update(**_OP.op.named(args))


_OP = register(
    Op(
        reference.triangle_multiplication,
        check=_check,
        outputs=lambda x, *_: [x.new_empty(x.shape)],
        kernels=_KERNELS,
        choose=first_willing(_KERNELS),
        cases=CASES,
        cost=_cost,
        peers=[Peer("cuequivariance_torch", _load_cuequivariance)],
        no_gradient=("mask",),
        autocast=("x",),
        ragged="mask",
        limits="256 channels, 128 in fp32",
        cards=["H100", "H200"],
    )
)

"""The declarations, and the functions that users call."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.declaration import Case, Kernel, Op, moved_bytes
from burnish.ops.products import cases, kernels, reference
from burnish.ops.registration import Registered, register


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`.

    x: [..., inputs]
    weight: [outputs, inputs]
    bias: [outputs]

    All have one dtype. A float32 product has float32's accuracy, whether or not TF32 is allowed.

    >>> burnish.ops.linear(torch.ones(2, 3), torch.ones(1, 3), torch.tensor([0.5]))
    tensor([[3.5000],
            [3.5000]])
    """
    return _LINEAR(x, weight, bias)[0]


def swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor, recompute: bool = False) -> Tensor:
    """`silu(x @ gate_weight.T) * (x @ up_weight.T)`, the first half of a Llama's or Qwen's MLP.

    x: [..., inputs]
    gate_weight, up_weight: [outputs, inputs], in the dtype of x

    For its backward it keeps two tensors of the output's size. With `recompute` it keeps none, and multiplies again.

    >>> gate_weight, up_weight = torch.randn(2 * 48, 16).chunk(2)
    >>> burnish.ops.swiglu(torch.randn(2, 5, 16), gate_weight, up_weight).shape
    torch.Size([2, 5, 48])
    """
    return _SWIGLU(x, gate_weight, up_weight, recompute)[0]


def _check_weights(x: Tensor, **weights: Tensor) -> None:
    require_floats(x=x)
    if x.dim() == 0:
        raise BurnishError("x has shape [], and must have [..., inputs].")
    require_dtype([x.dtype], **weights)
    require_dimensions("[outputs, inputs]", **weights)
    require_shape("[outputs, inputs]", [next(iter(weights.values())).shape[0], x.shape[-1]], **weights)


def _check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _check_weights(x, weight=weight)
    require_dtype([x.dtype], bias=bias)
    require_shape("[outputs]", weight.shape[:1], bias=bias)


def _check_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor, recompute: bool) -> None:
    _check_weights(x, gate_weight=gate_weight, up_weight=up_weight)


def _declare(
    function: Callable[..., Tensor], check: Callable[..., None], choices: Sequence[Kernel], calls: Mapping[str, Case],
    products: int, tensors: Sequence[str],
) -> Registered:  # fmt: skip
    def cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
        flops = 2 * products * outputs[0].numel() * args[0].shape[-1] * (3 if backward else 1)
        return Cost(moved_bytes(args, outputs, backward), flops, args[0].dtype)

    return register(
        Op(
            function,
            check=check,
            outputs=lambda x, weight, *_: [x.new_empty(*x.shape[:-1], weight.shape[0])],
            kernels=choices,
            choose=partial(kernels.choose, choices),
            cases=calls,
            cost=cost,
            autocast=tensors,
            cards=["H100", "H200"],
        )
    )


_LINEAR = _declare(reference.linear, _check_linear, kernels.LINEAR, cases.LINEAR, 1, ("x", "weight", "bias"))
_SWIGLU = _declare(reference.swiglu, _check_swiglu, kernels.SWIGLU, cases.SWIGLU, 2, ("x", "gate_weight", "up_weight"))

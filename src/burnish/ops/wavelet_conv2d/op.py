"""The declaration, and the function that users call."""

from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_floats, require_shape
from burnish.ops.declaration import Op, memory_bound
from burnish.ops.registration import register
from burnish.ops.wavelet_conv2d import reference
from burnish.ops.wavelet_conv2d.cases import CASES
from burnish.ops.wavelet_conv2d.launch import KERNELS, LIMITS


def wavelet_conv2d(x: Tensor, weight: Tensor, wavelet_weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """WTConv: depthwise convolutions of an image and of each level of its Haar transform, summed.

    x: [batch, channels, height, width]
    weight: [channels, 1, side, side], for the image
    wavelet_weight: [levels, 4 * channels, 1, side, side], for band b of channel c at 4 * c + b
    bias: [channels]

    All convolutions have `padding="same"`. The output has the shape and dtype of `x`, and the parameters may have
    another dtype. `burnish.nn.WTConv2d` is the layer.

    >>> x, identity = torch.randn(2, 3, 7, 10), torch.ones(1, 12, 1, 1, 1)
    >>> torch.allclose(burnish.ops.wavelet_conv2d(x, torch.zeros(3, 1, 1, 1), identity), x, atol=1e-5)
    True
    """
    return _OP(x, weight, wavelet_weight, bias)[0]


def _check(x: Tensor, weight: Tensor, wavelet_weight: Tensor, bias: Tensor | None) -> None:
    require_floats(x=x, weight=weight, wavelet_weight=wavelet_weight, bias=bias)
    require_dimensions("[batch, channels, height, width]", x=x)
    require_dimensions("[channels, 1, side, side]", weight=weight)
    require_dimensions("[levels, 4 * channels, 1, side, side]", wavelet_weight=wavelet_weight)
    channels, side, levels = x.shape[1], weight.shape[-1], wavelet_weight.shape[0]
    if 0 in (*x.shape[1:], side):
        raise BurnishError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}, and only the batch may be empty."
        )
    require_shape("[channels, 1, side, side]", [channels, 1, side, side], weight=weight)
    require_shape(
        "[levels, 4 * channels, 1, side, side]", [levels, 4 * channels, 1, side, side], wavelet_weight=wavelet_weight
    )
    require_shape("[channels]", [channels], bias=bias)


_OP = register(
    Op(
        reference.wavelet_conv2d,
        check=_check,
        outputs=lambda x, *_: [x.new_empty(x.shape)],
        kernels=KERNELS,
        choose=lambda *_: KERNELS[0],
        cases=CASES,
        cost=memory_bound,
        autocast=("x",),
        limits=LIMITS,
        cards=["H200"],
    )
)

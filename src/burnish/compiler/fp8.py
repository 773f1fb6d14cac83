"""Linear layers in 8-bit floats, with a scale for each tensor that follows its values at every call."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from burnish.core import torch_api

_LARGEST = 448.0  # of e4m3, which has no infinity
_MULTIPLE = 16  # cuBLAS takes rows of whole 16-byte words


class Fp8Linears(TorchFunctionMode):
    """Inside, `linear` rounds both operands to e4m3, where their sizes allow it."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and _fits(args[0], args[1]):
            return _linear(*args)
        return function(*args, **(kwargs or {}))


def _fits(x: Tensor, weight: Tensor) -> bool:
    is_matrix = weight.dim() == 2 and weight.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return is_matrix and x.numel() > 0 and weight.shape[0] % _MULTIPLE == 0 and weight.shape[1] % _MULTIPLE == 0


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., K] and weight [N, K] give [..., N]."""
    (rows, row_scale), (columns, column_scale) = _quantized(x.reshape(-1, x.shape[-1])), _quantized(weight)
    product = torch_api.scaled_product(rows, columns.T, row_scale, column_scale, x.dtype)
    return (product if bias is None else product + bias.to(x.dtype)).view(*x.shape[:-1], -1)


def _quantized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scale = (matrix.abs().amax().float() / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    return (matrix.float() / scale).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).contiguous(), scale

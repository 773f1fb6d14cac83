"""The declaration, and the function that users call."""

from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.core.tensors import dtype_name
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.declaration import FLOATS, Op
from burnish.ops.registration import register
from burnish.ops.scaled_matmul import cases, launch, reference
from burnish.ops.scaled_matmul.reference import FP8


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """(a @ b) * a_scale * b_scale + bias, where a and b are both FP8 (e4m3 or e5m2) or both INT8.

    a: [..., K]
    b: [K, N], best the transpose of a weight [N, K]; any other layout is copied
    a_scale: one number, or [..., 1]
    b_scale: one number, or [1, N]
    bias: [N]

    >>> a, b = torch.tensor([[1, 2]], dtype=torch.int8), torch.tensor([[3, 0], [4, -1]], dtype=torch.int8)
    >>> burnish.ops.scaled_matmul(a, b, torch.tensor(0.5), torch.tensor([[1.0, 8.0]]), out_dtype=torch.float32)
    tensor([[ 5.5000, -8.0000]])
    """
    return _OP(a, b, a_scale, b_scale, bias, out_dtype)[0]


def _check(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> None:
    require_dtype([*FP8, torch.int8], a=a)
    require_dtype(FP8 if a.dtype in FP8 else [torch.int8], b=b)
    require_floats(a_scale=a_scale, b_scale=b_scale, bias=bias)
    if out_dtype not in (*FLOATS, torch.float64):
        raise BurnishError(f"out_dtype is {dtype_name(out_dtype)}, and must be fp32, fp16, bf16 or fp64.")
    require_dimensions("[K, N]", b=b)
    require_shape("[..., K]", (*a.shape[:-1], b.shape[0]), a=a)
    require_shape("[N]", b.shape[1:], bias=bias)
    if a_scale.numel() != 1:
        require_shape("one number or [..., 1]", (*a.shape[:-1], 1), a_scale=a_scale)
    if b_scale.numel() != 1:
        require_shape("one number or [1, N]", (1, b.shape[1]), b_scale=b_scale)


def _outputs(a: Tensor, b: Tensor, *others: Any) -> list[Tensor]:
    return [a.new_empty((*a.shape[:-1], b.shape[1]), dtype=others[-1])]


_OP = register(
    Op(
        reference.scaled_matmul,
        check=_check,
        outputs=_outputs,
        kernels=launch.KERNELS,
        choose=launch.choose,
        cases=cases.CASES,
        cost=cases.cost,
        peers=cases.PEERS,
        typed=["a_scale", "b_scale", "bias"],
        limits=launch.LIMITS,
        cards=["H100", "H200"],
    )
)

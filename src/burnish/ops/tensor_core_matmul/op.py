"""The declaration, and the function that users call."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dtype, require_shape
from burnish.ops.declaration import Kernel, Op, memory_bound
from burnish.ops.registration import register
from burnish.ops.tensor_core_matmul import reference, scaled
from burnish.ops.tensor_core_matmul.arithmetic import FORMATS, TensorCoreArithmetic
from burnish.ops.tensor_core_matmul.cases import CASES

_FIELDS = [field.name for field in fields(TensorCoreArithmetic)]


def tensor_core_matmul(
    a: Tensor, b: Tensor, c: Tensor | None = None, arithmetic: TensorCoreArithmetic | None = None
) -> Tensor:
    """a [..., M, K] @ b [..., K, N] + c in float32, bit for bit as instructions that are chained along K give it.

    `arithmetic` is by default Hopper's for the operands' dtype, where float32 stands for TF32. If it is given,
    operands of another dtype are first converted to its format. `c` is float32, and broadcasts to the result.

    >>> a, b = torch.tensor([[1.0, 2**-7]]).to(torch.float8_e5m2), torch.tensor([[1.0], [2**-7]]).to(torch.float8_e5m2)
    >>> burnish.ops.tensor_core_matmul(a, b).item(), burnish.ops.tensor_core_matmul(a.half(), b.half()).item()
    (1.0, 1.00006103515625)
    """
    if arithmetic is None:
        arithmetic = TensorCoreArithmetic.hopper(a.dtype)
        require_dtype([a.dtype], b=b)
    return _OP(a, b, c, *(getattr(arithmetic, name) for name in _FIELDS))[0]


def _check(a: Tensor, b: Tensor, c: Tensor | None, *_: Any) -> None:
    require_dtype([*FORMATS.values(), torch.float64], a=a, b=b)
    require_dtype([torch.float32], c=c)
    if min(a.dim(), b.dim()) < 2:
        raise BurnishError(f"a has shape {list(a.shape)} and b {list(b.shape)}. Each needs two dimensions or more.")
    require_shape("[..., K, N]", (*a.shape[:-2], a.shape[-1], b.shape[-1]), b=b)
    shape = [*a.shape[:-1], b.shape[-1]]
    given = [] if c is None else list(c.shape)
    if len(given) > len(shape) or any(
        its not in (1, ours) for its, ours in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise BurnishError(f"c has shape {given}, which does not broadcast to that of the result, {shape}.")


_KERNEL = Kernel("scaled", scaled.forward)
_OP = register(
    Op(
        reference.tensor_core_matmul,
        check=_check,
        outputs=scaled.outputs,
        kernels=[_KERNEL],
        choose=lambda *_: _KERNEL,
        cases=CASES,
        cost=memory_bound,
        dtypes=list(FORMATS.values()),
        typed=("a", "b"),
        compilable=False,
        canonical=lambda args, outputs: [outputs[0].view(torch.int32)],  # so that every bit is judged
        cards=["H100", "H200"],
    )
)

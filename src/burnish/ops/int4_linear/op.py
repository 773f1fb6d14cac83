"""The declaration, and the function that users call."""

import torch
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.declaration import Op
from burnish.ops.four_bit.products import by_rows, cost
from burnish.ops.int4_linear import reference
from burnish.ops.int4_linear.cases import CASES
from burnish.ops.int4_linear.launch import FORMAT
from burnish.ops.registration import register


def int4_linear(
    x: Tensor,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    format: str = "gptq",
    group_size: int = 128,
    bias: Tensor | None = None,
) -> Tensor:
    """x [..., inputs] times the weights (code - zero point) * scale of a "gptq", "gptq_v2" or "awq" checkpoint.

    qweight: int32, [inputs / 8, outputs] in GPTQ and [inputs, outputs / 8] in AWQ
    qzeros: int32 [groups, outputs / 8]
    scales: [groups, outputs], in any floating-point dtype
    g_idx: int32 [inputs], each input's group. An input whose group does not exist has weights of zero. Leave it out
        if the groups are in order, since the fast kernel for few rows does not take it
    group_size: the inputs of a group, or -1 for all

    Only x and the bias get gradients.

    >>> qweight = torch.full((1, 8), 0x76543210, dtype=torch.int32)  # codes 0 to 7, for every output
    >>> qzeros, scales = torch.full((1, 1), 0x11111111, dtype=torch.int32), torch.full((1, 8), 0.5)
    >>> burnish.ops.int4_linear(torch.eye(8), qweight, qzeros, scales, format="gptq_v2")[:, 0]
    tensor([-0.5000,  0.0000,  0.5000,  1.0000,  1.5000,  2.0000,  2.5000,  3.0000])
    """
    return _OP(x, qweight, qzeros, scales, g_idx, format, group_size, bias)[0]


def stored_shapes(inputs: int, outputs: int, format: str, group_size: int) -> dict[str, tuple[int, int]]:
    """Of a layer's tensors. It is an error if the format cannot hold such a layer."""
    if format not in reference.ZERO_OFFSETS:
        raise BurnishError(f"format is {format!r}, and must be one of {', '.join(map(repr, reference.ZERO_OFFSETS))}.")
    if group_size <= 0 and group_size != -1:
        raise BurnishError(f"group_size is {group_size}, and must be positive, or -1 for a single group.")
    if outputs % 8 or (format != "awq" and inputs % 8):
        packed = "outputs" if format == "awq" else "inputs and outputs"
        raise BurnishError(f"{format} packs {packed} in eights, and there are {inputs} inputs and {outputs} outputs.")
    groups = cdiv(inputs, reference.inputs_in_group(group_size, inputs))
    qweight = (inputs, outputs // 8) if format == "awq" else (inputs // 8, outputs)
    return {"qweight": qweight, "qzeros": (groups, outputs // 8), "scales": (groups, outputs)}


def _check(
    x: Tensor,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None,
    format: str,
    group_size: int,
    bias: Tensor | None,
) -> None:
    require_floats(x=x, scales=scales)
    require_dtype([torch.int32], qweight=qweight, qzeros=qzeros, g_idx=g_idx)
    require_dtype([x.dtype], bias=bias)
    require_dimensions("[groups, outputs]", scales=scales)
    if x.dim() == 0:
        raise BurnishError("x has no dimensions, and must have [..., inputs].")
    inputs, outputs = x.shape[-1], scales.shape[1]
    shapes = stored_shapes(inputs, outputs, format, group_size)
    layout = "[inputs, outputs / 8]" if format == "awq" else "[inputs / 8, outputs]"
    require_shape(f"{format}'s {layout}", shapes["qweight"], qweight=qweight)
    require_shape(f"[groups, outputs] for group_size {group_size}", shapes["scales"], scales=scales)
    require_shape("[groups, outputs / 8]", shapes["qzeros"], qzeros=qzeros)
    require_shape("[inputs]", [inputs], g_idx=g_idx)
    require_shape("[outputs]", [outputs], bias=bias)


_KERNELS = FORMAT.kernels()
_OP = register(
    Op(
        reference.int4_linear,
        check=_check,
        outputs=lambda x, qweight, qzeros, scales, *_: [x.new_empty(*x.shape[:-1], scales.shape[1])],
        kernels=_KERNELS,
        choose=by_rows(_KERNELS),
        cases=CASES,
        cost=cost,
        peers=[FORMAT.cublas()],
        no_gradient=["scales"],
        autocast=["x", "bias"],
        cards=["H100", "H200"],
    )
)

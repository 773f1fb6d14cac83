"""Each op's forward and backward, as products with epilogues.

A weight's gradient sums over the rows, and the template takes no K at run time. So that product is PyTorch's.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.codegen.triton_api import can_widen_buffers
from burnish.ops.declaration import Kernel
from burnish.ops.products.rendered import Epilogue, Family

_FAMILIES = (
    Family("estimated"),
    Family("pingpong", pingpong=True),
    Family("thirds", in_thirds=True),
    Family("pingpong_thirds", pingpong=True, in_thirds=True),
)
_CHAIN_BLOCK = 2048
_SHORT_DEPTH = 1024  # up to which a tile's epilogue takes long enough, beside its products, to be worth hiding
_MANY_OUTPUTS = 3 * 132 * 128 * 128  # three tiles for each of an H100's SMs, so that there is one to hide it behind

_PLAIN = Epilogue((), ("product0",))
_BIASED = Epilogue(("biased = product0 + side",), ("biased",))

_SILU = ("sigmoid = 1.0 / (1.0 + {exp}(-product0))", "silu = product0 * sigmoid")
_HIDDEN = "hidden = silu * product1"
_SLOPE = (
    "slope = product1 * (sigmoid + silu * (1.0 - sigmoid))"  # of `hidden` along the gate. Along the other it is `silu`
)
_GATED = Epilogue((*_SILU, _HIDDEN), ("hidden",))
_GATED_WITH_SLOPES = Epilogue((*_SILU, _HIDDEN, _SLOPE), ("hidden", "slope", "silu"))
_GATED_BACKWARD = Epilogue((*_SILU, _SLOPE, "d_gate = side * slope", "d_up = side * silu"), ("d_gate", "d_up"))


def choose(choices: Sequence[Kernel], x: Tensor, weight: Tensor, *rest: object) -> Kernel:
    usual, pingpong = choices[0], choices[-1 if can_widen_buffers() else 1]
    outputs, depth = weight.shape
    hides_epilogue = depth <= _SHORT_DEPTH and x.numel() * outputs >= _MANY_OUTPUTS * depth
    return pingpong if hides_epilogue and not pingpong.declines(x, weight, *rest) else usual


def _linear(family: Family, saves: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    return family.multiply(_PLAIN if bias is None else _BIASED, x, [weight], bias)


def _linear_backward(
    family: Family, grads: Sequence[Tensor], kept: Sequence[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> list[Tensor | None]:
    grad = grads[0].contiguous()
    (d_x,) = family.multiply(_PLAIN, grad, [weight.T])
    return [d_x, _rows(grad).T @ _rows(x), None if bias is None else _rows(grad).sum(0)]


def _swiglu(family: Family, saves: bool, x: Tensor, gate: Tensor, up: Tensor, recompute: bool) -> list[Tensor]:
    return family.multiply(_GATED_WITH_SLOPES if saves and not recompute else _GATED, x, [gate, up])


def _slopes(x: Tensor, gate: Tensor, up: Tensor, recompute: bool) -> list[Tensor]:
    return [] if recompute else [x.new_empty(*x.shape[:-1], gate.shape[0]) for _ in range(2)]


def _swiglu_backward(
    family: Family,
    grads: Sequence[Tensor],
    kept: Sequence[Tensor],
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    recompute: bool,
) -> list[Tensor]:
    grad, rows = grads[0].contiguous(), _rows(x)
    if recompute:
        d_gate, d_up = family.multiply(_GATED_BACKWARD, rows, [gate, up], _rows(grad))
    else:
        d_gate, d_up = (grad.new_empty(len(rows), len(gate)) for _ in range(2))
        slopes = (each.contiguous() for each in kept)
        chain_rule[(cdiv(grad.numel(), _CHAIN_BLOCK),)](grad, *slopes, d_gate, d_up, grad.numel(), _CHAIN_BLOCK)
    return [(d_gate @ gate).addmm_(d_up, up).view(x.shape), d_gate.T @ rows, d_up.T @ rows]


@triton.jit
def chain_rule(grad_ptr, gate_slope_ptr, up_slope_ptr, d_gate_ptr, d_up_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < count
    grad, gate_slope, up_slope = (
        tl.load(grad_ptr + at, mask),
        tl.load(gate_slope_ptr + at, mask),
        tl.load(up_slope_ptr + at, mask),
    )
    tl.store(d_gate_ptr + at, grad.to(tl.float32) * gate_slope, mask)
    tl.store(d_up_ptr + at, grad.to(tl.float32) * up_slope, mask)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


LINEAR = [
    Kernel(each.name, partial(_linear, each), partial(_linear_backward, each), declines=each.declines)
    for each in _FAMILIES
]
SWIGLU = [
    Kernel(each.name, partial(_swiglu, each), partial(_swiglu_backward, each), _slopes, each.declines)
    for each in _FAMILIES
]

"""Translates pointwise ATen nodes into lines of Triton, which Gluon accepts too.

Floating values are held in float32 whatever their dtype in the graph, and rounded when they are stored. The lines
need `triton.language` as `tl` and its `libdevice`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from burnish.core.graphs import arguments, has_static_tensors, is_reshape, value
from burnish.core.torch_api import OpOverload

aten, prims = torch.ops.aten, torch.ops.prims

TRITON_DTYPES = {
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.bool: "tl.int1",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
}

_MAXIMUM = "tl.maximum({}, {}, tl.PropagateNan.ALL)"
_MINIMUM = "tl.minimum({}, {}, tl.PropagateNan.ALL)"
_LIBDEVICE = "acos acosh asin asinh atan atanh cos cosh erf erfc erfinv expm1 lgamma log log10 log1p log2 sin sinh tan tanh trunc"  # noqa: E501
# The coefficients of x to x^5 in a minimax fit on [0, 4]. Beyond that it keeps falling, and erf is 1 in float32.
_LOG2_ERFC = (-1.6278981, -0.91862961, -0.14799328, 0.028768121, -0.0026782397)


def _power(base: str, exponent: str) -> str:
    exact = {"1.0": "{0}", "2.0": "{0} * {0}", "3.0": "{0} * {0} * {0}", "0.5": "tl.sqrt_rn({0})"}
    return exact.get(exponent, "libdevice.pow({0}, {1})").format(base, exponent)


def _clamp(x: str, low: str | None, high: str | None) -> str:
    x = x if low is None else _MAXIMUM.format(x, low)
    return x if high is None else _MINIMUM.format(x, high)


def _quick_erf(x: str) -> str:
    """Within 6e-5 of itself, in half of libdevice's instructions. Near 0 the difference from 1 would cancel."""
    log_erfc = f"tl.abs({x}) * {_LOG2_ERFC[-1]}"
    for coefficient in reversed(_LOG2_ERFC[:-1]):
        log_erfc = f"tl.abs({x}) * ({coefficient} + {log_erfc})"
    far = f"libdevice.copysign(1.0 - tl.exp2({log_erfc}), {x})"
    return f"tl.where(tl.abs({x}) < {2**-8}, {2 / math.sqrt(math.pi):.8} * {x}, {far})"


def _scaled(x: str, alpha: str) -> str:
    return x if alpha in ("1", "1.0") else f"{alpha} * {x}"


# A format string or a function, over the op's arguments in the order of its schema. `{exp}` is the exponential.
_Form = str | Callable[..., str]

_ON_FLOATS: dict[Any, _Form] = {
    **{getattr(aten, name): f"libdevice.{name}({{0}})" for name in _LIBDEVICE.split()},
    aten.atan2: "libdevice.atan2({0}, {1})",
    aten.ceil: "tl.ceil({0})",
    aten.clamp: _clamp,
    aten.clamp_max: _MINIMUM,
    aten.clamp_min: _MAXIMUM,
    aten.div.Scalar: "{0} / {1}",
    aten.div.Tensor: "{0} / {1}",
    aten.exp: "{exp}({0})",
    aten.exp2: "libdevice.exp2({0})",
    aten.floor: "tl.floor({0})",
    aten.fmod: "libdevice.fmod({0}, {1})",
    aten.isinf: 'tl.abs({0}) == float("inf")',
    aten.isnan: "{0} != {0}",
    aten.maximum: _MAXIMUM,
    aten.minimum: _MINIMUM,
    aten.pow: _power,
    aten.reciprocal: "1.0 / {0}",
    aten.relu: _MAXIMUM.format("{0}", "0.0"),
    aten.round.default: "libdevice.rint({0})",
    aten.rsqrt: "libdevice.rsqrt({0})",
    aten.sigmoid: "1.0 / (1.0 + {exp}(-{0}))",
    aten.sign: "({0} > 0.0).to(tl.float32) - ({0} < 0.0).to(tl.float32)",
    aten.sqrt: "tl.sqrt_rn({0})",
}

_ON_NUMBERS: dict[Any, _Form] = {
    aten.abs: "tl.abs({0})",
    aten.add: lambda x, y, alpha: f"{x} + {_scaled(y, alpha)}",
    aten.eq: "{0} == {1}",
    aten.ge: "{0} >= {1}",
    aten.gt: "{0} > {1}",
    aten.le: "{0} <= {1}",
    aten.lt: "{0} < {1}",
    aten.mul: "{0} * {1}",
    aten.ne: "{0} != {1}",
    aten.neg: "{0} * -1",  # Triton negates by subtracting from zero, which loses the sign of a zero
    aten.sub: lambda x, y, alpha: f"{x} - {_scaled(y, alpha)}",
}

_ON_ANYTHING: dict[Any, _Form] = {
    aten.bitwise_and: "{0} & {1}",
    aten.bitwise_not: "~{0}",
    aten.bitwise_or: "{0} | {1}",
    aten.bitwise_xor: "{0} ^ {1}",
    aten.clone: "{0}",
    aten.logical_and: "({0} != 0) & ({1} != 0)",
    aten.logical_not: "{0} == 0",
    aten.logical_or: "({0} != 0) | ({1} != 0)",
    aten.logical_xor: "({0} != 0) ^ ({1} != 0)",
    aten.where.self: "tl.where({0}, {1}, {2})",
}


def is_pointwise(node: Node) -> bool:
    """Whether `translate` takes this node."""
    if not isinstance(node.target, OpOverload) or not has_static_tensors(node):
        return False
    if any(value(each).dtype not in TRITON_DTYPES for each in (node, *node.all_input_nodes)):
        return False
    return node.target is prims.convert_element_type.default or is_reshape(node) or _form(node) is not None


def translate(node: Node, names: Mapping[Node, str], precision: torch.dtype) -> str:
    """The expression for `node`, over the variables that `names` gives for its inputs.

    `precision` is the dtype that the region works in. A cast to a narrower dtype is taken as deliberate and rounds;
    other casts between floats do not. Below float32 the hardware's fast exponential is exact enough, also for erf.
    """
    if is_reshape(node):
        return names[node.all_input_nodes[0]]
    if node.target is prims.convert_element_type.default:
        return _cast(names[node.all_input_nodes[0]], value(node).dtype, precision)
    form, dtype = _form(node), _compute_dtype(node)
    assert form is not None, f"{node.target} is not pointwise"
    operands = [
        names[given] if name == "condition" else _operand(given, names, dtype)
        for name, given in arguments(node).items()
        if name != "memory_format"
    ]
    if node.target is aten.erf.default and precision.itemsize < 4:
        return _quick_erf(str(operands[0]))
    if isinstance(form, str):
        return form.format(*operands, exp="tl.exp" if precision.itemsize < 4 else "libdevice.exp")
    return form(*operands)


def instructions(node: Node) -> int:
    """Roughly how many an element takes. A function of libdevice is a range reduction and a polynomial."""
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    return 20 if name in _LIBDEVICE.split() else 10 if name in ("exp", "pow", "sigmoid", "sqrt") else 1


def widened(expression: str, dtype: torch.dtype) -> str:
    """A loaded value as the translated lines hold it."""
    return f"{expression}.to(tl.float32)" if dtype in (torch.float16, torch.bfloat16) else expression


def literal(number: float, dtype: torch.dtype = torch.float32) -> str:
    if not dtype.is_floating_point:
        return repr(bool(number) if dtype is torch.bool else int(number))
    rounded = _to_float32(number)
    if not math.isfinite(rounded):
        return f'float("{rounded}")'
    return repr(float(number) if rounded else rounded)


def _to_float32(number: float) -> float:
    if abs(number) > torch.finfo(torch.float32).max:
        return math.copysign(math.inf, number)
    return 0.0 if abs(number) < 2.0**-150 else number


def _form(node: Node) -> _Form | None:
    dtype = _compute_dtype(node)
    tables = [_ON_ANYTHING]
    if dtype is not torch.bool:
        tables.append(_ON_NUMBERS)
    if dtype.is_floating_point:
        tables.append(_ON_FLOATS)
    keys = (node.target, getattr(node.target, "overloadpacket", None))
    return next((table[key] for table in tables for key in keys if key in table), None)


def _compute_dtype(node: Node) -> torch.dtype:
    """The type that the operands are brought to. For comparisons it is not the result's."""
    dtype = value(node).dtype
    if dtype is torch.bool:
        operands = [value(each).dtype for each in node.all_input_nodes]
        floats = any(each.is_floating_point for each in operands) or any(isinstance(each, float) for each in node.args)
        dtype = torch.float32 if floats else torch.bool if set(operands) == {torch.bool} else torch.int64
    return torch.float32 if dtype.is_floating_point else dtype


def _operand(given: Any, names: Mapping[Node, str], dtype: torch.dtype) -> str | None:
    if given is None:
        return None
    if not isinstance(given, Node):
        return literal(given, dtype)
    held_as = torch.float32 if value(given).is_floating_point() else value(given).dtype
    return names[given] if held_as is dtype else f"{names[given]}.to({TRITON_DTYPES[dtype]})"


def _cast(name: str, dtype: torch.dtype, precision: torch.dtype) -> str:
    if dtype is torch.bool:
        return f"{name} != 0"
    if dtype.is_floating_point and dtype.itemsize >= precision.itemsize:
        return f"{name}.to(tl.float32)"
    return widened(f"{name}.to({TRITON_DTYPES[dtype]})", dtype)

"""Runs ordinary PyTorch code in float64, whatever casts it contains, with the random draws of an earlier run."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch

from burnish.core.fused_attention import GPU_BACKWARD_OPS, GPU_OPS, FusedAttention
from burnish.core.graphs import is_random
from burnish.core.torch_api import (
    GROUPED_PRODUCT,
    Interceptor,
    convolution_without_cudnn,
    schema_arguments,
    tree_map,
    written_arguments,
)
from burnish.judge.attention import fused_attention

aten = torch.ops.aten

_WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64) | {
    torch.complex64: torch.complex128
}
_MOST_WIDENED = 1 << 25  # elements of a product's right operand at a time, which is 256 MB
_LEAST_COLUMNS = 256  # with fewer, reading the left operand again would take longer than multiplying
_MOST_TAPS = 600_000_000  # of one image, which is 5 GB


def widen(item: Any) -> Any:
    """A tensor or a dtype in double precision. Anything else is returned as it is."""
    if isinstance(item, torch.Tensor):
        return item.to(_WIDER.get(item.dtype, item.dtype))
    return _WIDER.get(item, item) if isinstance(item, torch.dtype) else item


def _drops_inside(op: Any, args: Any) -> bool:
    given = zip(schema_arguments(op), args, strict=False)
    return any(argument.name in ("dropout", "dropout_p") and rate > 0 for argument, rate in given)


def _is_slow_in_cudnn(x: torch.Tensor, *others: Any) -> bool:
    """Transposed, it leaves the float64 tensor cores idle."""
    *_, transposed, _, groups = others
    return bool(x.is_cuda and x.dtype is torch.float64 and transposed and groups == 1)


def _transposed(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *settings: Any) -> torch.Tensor:
    """PyTorch's own kernel stores every tap of an image, so it gets a few output channels at a time."""
    step = max(1, _MOST_TAPS // max(1, math.prod(x.shape[2:]) * math.prod(weight.shape[2:])))
    parts = [
        convolution_without_cudnn(x, some, None if bias is None else bias[index * step :][:step], *settings)
        for index, some in enumerate(weight.split(step, 1))
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _has_large_weight(op: Any, args: Any) -> bool:
    is_dense = op in (aten.mm.default, aten.addmm.default) and all(each.layout == torch.strided for each in args)
    return is_dense and args[-1].dtype in _WIDER and args[-1].numel() > _MOST_WIDENED


def _by_columns(op: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """A product that never holds its right operand in float64 whole. A vocabulary's head would take gigabytes."""
    *biases, left, right = *map(widen, args[:-1]), args[-1]
    depth, width = right.shape
    result: torch.Tensor = left.new_empty(len(left), width)
    step = max(_MOST_WIDENED // depth, _LEAST_COLUMNS)
    for columns in (slice(start, start + step) for start in range(0, width, step)):
        own = [each.expand_as(result)[:, columns] for each in biases]
        result[:, columns] = op(*own, left, widen(right[:, columns]), **kwargs)
    return result


def _grouped_product(
    a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None = None, bias: None = None, out_dtype: object = None
) -> torch.Tensor:
    """The product of a mixture's experts, which has no float64 kernel. `offs` ends the groups of a 2-D operand."""
    if offs is None:
        return torch.matmul(widen(a), widen(b))
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([widen(a[:, group]) @ widen(b[group]) for group in groups])
    if a.dim() == 3:
        return _grouped_product(b.mT, a.mT, offs).mT.contiguous()
    result = a.new_zeros(len(a), b.shape[2], dtype=torch.float64)
    for group, weight in zip(groups, b, strict=True):
        result[group] = widen(a[group]) @ widen(weight)
    return result


class RecordDraws(Interceptor):
    """Keeps what each random op of an eager run drew."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[torch.Tensor] = []
        self.saw_randomness = False

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.saw_randomness |= is_random(op) or _drops_inside(op, args)
        if is_random(op):
            self.draws.append((result[1] if op is aten.native_dropout.default else result).clone())
        return result


class Float64(Interceptor):
    """Widens every op's operands. Tensors that the code writes to must be float64 already, or the write is lost."""

    def __init__(self, draws: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self._draws = iter(draws)

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(op, "is_view", False):
            return op(*args, **kwargs)
        if op is aten.embedding.default:  # a vocabulary's table would take gigabytes
            return widen(op(*args, **kwargs))
        if op is GROUPED_PRODUCT:
            return _grouped_product(*args, **kwargs)
        if _has_large_weight(op, args):
            return _by_columns(op, args, kwargs)
        args, kwargs = tree_map(widen, (args, kwargs))
        if op is aten.convolution.default and not kwargs and _is_slow_in_cudnn(*args):
            return _transposed(*args)
        if op in GPU_OPS + GPU_BACKWARD_OPS and (call := FusedAttention.of_call(op, args, kwargs)):
            return fused_attention(op, args, kwargs, call)
        if not is_random(op):
            return tree_map(widen, op(*args, **kwargs))
        draw = next(self._draws, None)
        if draw is None:
            raise RuntimeError(f"{op} draws random numbers that the eager run did not expose")
        if op is aten.native_dropout.default:
            return args[0] * draw / (1 - args[1]), draw
        return args[0].copy_(draw) if written_arguments(op, args, kwargs) else widen(draw)

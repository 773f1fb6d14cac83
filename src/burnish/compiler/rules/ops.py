"""The few ops that the search reasons about, each with its meaning in plain PyTorch."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Shape = tuple[int, ...]

_LEAST_SHARED = 8  # elements that ranges must have in common for a partial sum of their own to be worth a kernel


class Op:
    def run(self, *tensors: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Input(Op):
    index: int
    channels_last: bool = False


@dataclass(frozen=True)
class Eye(Op):
    """The mask of a main diagonal, in a shape with two dimensions longer than 1."""

    shape: Shape
    device: torch.device

    def run(self, *_: Tensor) -> Tensor:
        index = torch.arange(max(self.shape), device=self.device)
        return (index[:, None] == index).view(self.shape)


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def run(self, *tensors: Tensor) -> Tensor:
        return tensors[0].reshape(self.shape)


@dataclass(frozen=True)
class Permute(Op):
    order: Shape

    def run(self, *tensors: Tensor) -> Tensor:
        return tensors[0].permute(self.order)


@dataclass(frozen=True)
class Pointwise(Op):
    """Its operands all have the result's rank."""

    target: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    """With `...` in the place of each operand."""
    keywords: tuple[tuple[str, Any], ...] = ()

    def filled(self, operands: Sequence[Any]) -> list[Any]:
        rest = iter(operands)
        return [next(rest) if argument is ... else argument for argument in self.arguments]

    def run(self, *tensors: Tensor) -> Tensor:
        return self.target(*self.filled(tensors), **dict(self.keywords))


class Window(NamedTuple):
    """Along one dimension, `outputs` means of `size` neighbours each. The first begins at `start`."""

    start: int
    size: int
    step: int
    outputs: int

    @property
    def stop(self) -> int:
        return self.start + (self.outputs - 1) * self.step + self.size


@dataclass(frozen=True)
class Pool(Op):
    """A mean has one window, a slice has windows of one element, and average pooling lies between."""

    windows: tuple[tuple[int, Window], ...]
    """By dimension."""

    @property
    def is_slice(self) -> bool:
        return all(window.size == 1 for _, window in self.windows)

    def run(self, *tensors: Tensor) -> Tensor:
        (x,) = tensors
        for dim, window in self.windows:
            x = _take(x, dim, range(window.start, window.stop, window.step if window.size == 1 else 1))
        if self.is_slice:
            return x
        x, counts, averaged = _widened(x), list(x.shape), list[int]()
        for dim, (_, size, step, count) in self.windows:
            if size > 1 and count > 1 and step != size:
                lines = x.reshape(-1, 1, x.shape[dim], math.prod(x.shape[dim + 1 :]))
                x = F.avg_pool2d(lines, (size, 1), (step, 1)).reshape(*x.shape[:dim], count, *x.shape[dim + 1 :])
            counts[dim] = count
        tiles: list[int] = []
        for size, count in zip(x.shape, counts, strict=True):
            tiles += [count] if size == count else [count, size // count]
            averaged += [] if size == count else [len(tiles) - 1]
        return x.reshape(tiles).mean(averaged) if averaged else x


@dataclass(frozen=True)
class Sums(Op):
    """Along some dimensions, one sum for each range of indices, all divided by `divisor`."""

    ranges: tuple[tuple[int, tuple[range, ...]], ...]
    divisor: int

    def run(self, *tensors: Tensor) -> Tensor:
        x = _widened(tensors[0])
        for dim, ranges in self.ranges:  # outermost first, so that the one pass over the whole tensor reads full lines
            x = _range_sums(x, dim, ranges)
        return x / self.divisor


@dataclass(frozen=True)
class Extreme(Op):
    """The largest or smallest value along `dims`, which stay with size 1."""

    dims: Shape
    largest: bool

    def run(self, *tensors: Tensor) -> Tensor:
        return (torch.amax if self.largest else torch.amin)(tensors[0], self.dims, keepdim=True)


@dataclass(frozen=True)
class MaxPool(Op):
    dims: Shape
    settings: tuple[Any, ...]
    """Kernel, stride, padding, dilation and `ceil_mode`."""

    def run(self, *tensors: Tensor) -> Tensor:
        return (torch.max_pool2d if len(self.dims) == 2 else torch.max_pool3d)(tensors[0], *self.settings)


@dataclass(frozen=True)
class Dot(Op):
    """`(a * b).sum(-1)` of two operands of one rank, which is any matrix product.

    Rows, columns and batches differ only in which operand is broadcast, so views and pools pass as they pass `a * b`.
    """

    def run(self, *tensors: Tensor) -> Tensor:
        a, b = tensors
        *dims, last = range(a.dim())
        batch = [dim for dim in dims if a.shape[dim] == b.shape[dim]]
        rows = [dim for dim in dims if a.shape[dim] > b.shape[dim]]
        columns = [dim for dim in dims if a.shape[dim] < b.shape[dim]]
        order, batches = batch + rows + columns, math.prod(a.shape[dim] for dim in batch)
        left, right = (each.permute(*order, last).reshape(batches, -1, a.shape[-1]) for each in tensors)
        result = left[0] @ right[0].T if batches == 1 else left @ right.mT
        result = result.reshape([max(a.shape[dim], b.shape[dim]) for dim in order])
        return result.permute([order.index(dim) for dim in dims])


class Axis(NamedTuple):
    """A convolution's settings along one spatial dimension."""

    stride: int = 1
    padding: int = 0
    dilation: int = 1
    output_padding: int = 0

    def length(self, size: int, taps: int, transposed: bool) -> int:
        reach = (taps - 1) * self.dilation + 1
        if transposed:
            return (size - 1) * self.stride - 2 * self.padding + reach + self.output_padding
        return (size + 2 * self.padding - reach) // self.stride + 1


@dataclass(frozen=True)
class Convolution(Op):
    """Without a bias."""

    axes: tuple[Axis, ...]
    transposed: bool
    groups: int

    def run(self, *tensors: Tensor) -> Tensor:
        x, weight = tensors
        stride, padding, dilation, extra = zip(*self.axes, strict=True)
        return torch.convolution(x, weight, None, stride, padding, dilation, self.transposed, extra, self.groups)


def _widened(x: Tensor) -> Tensor:
    """Half types are summed in float32 and rounded once, as eager's reductions are."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _take(x: Tensor, dim: int, indices: range) -> Tensor:
    return x[(slice(None),) * dim + (slice(indices.start, indices.stop, indices.step),)]


def _range_sums(x: Tensor, dim: int, ranges: Sequence[range]) -> Tensor:
    """What overlapping ranges share is summed once, and each adds its own ends.

    Taking the ends away from a total would be shorter, but would cancel digits and spread a NaN.
    """

    @functools.cache
    def total(indices: range) -> Tensor:
        return _take(x, dim, indices) if len(indices) == 1 else _take(x, dim, indices).sum(dim, keepdim=True)

    def parts(own: range) -> list[range]:
        alike = [each for each in ranges if each.step == own.step and (each.start - own.start) % own.step == 0]
        shared = range(max(each[0] for each in alike), min(each[-1] for each in alike) + own.step, own.step)
        if len(shared) < _LEAST_SHARED:
            return [own]
        ends = range(own.start, shared.start, own.step), range(shared.stop, own.stop, own.step)
        return [*filter(None, ends), shared]

    return torch.cat([functools.reduce(torch.add, map(total, parts(each))) for each in ranges], dim)

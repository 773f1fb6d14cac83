"""Steps that move a mean, an average pool or a slice into a convolution, transposed or not.

No step adds a zero weight or drops a tap: either would change which outputs a NaN reaches.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from burnish.compiler.rules.algebra import ADDITIONS, SUBTRACTIONS, SUMS, is_constant, scalings, target
from burnish.compiler.rules.ops import Axis, Convolution, Input, Pointwise, Window
from burnish.compiler.rules.steps.pools import Windows, split
from burnish.compiler.rules.terms import (
    Term,
    convolve,
    dot,
    exposed,
    mean,
    permute,
    pointwise,
    pool,
    reshape,
    sums,
    times,
)

_MOST_TAPS = 16  # along one dimension; each is a few ops of the rewritten graph


def pool_batch_or_channels(term: Term) -> Iterator[Term]:
    """mean(conv(x, w), batch) -> conv(mean(x, batch), w), and mean(conv(x, w), channels) -> conv(x, mean(w))"""
    (inner,) = term.args
    if not isinstance(op := inner.op, Convolution):
        return
    x, weight = inner.args
    moved, rest = split(term, lambda dim, at: dim == 0 or (dim == 1 and (op.groups == 1 or at.size == inner.shape[1])))
    if 0 in moved:
        x = pool(x, {0: moved[0]})
    if 1 in moved and op.groups == 1:
        weight = pool(weight, {int(op.transposed): moved[1]})
    elif 1 in moved:  # the groups' means, side by side, are the weights of one output over all inputs
        taps = weight.shape[2:]
        means = mean(
            weight if op.transposed else reshape(weight, (op.groups, inner.shape[1] // op.groups, *weight.shape[1:])),
            [1],
        )
        shape = (x.shape[1], 1, *taps) if op.transposed else (1, x.shape[1], *taps)
        yield pool(times(convolve(replace(op, groups=1), x, reshape(means, shape)), 1 / op.groups), rest)
        return
    if moved:
        yield pool(convolve(op, x, weight), rest)


def pool_into_tap_sums(term: Term) -> Iterator[Term]:
    """A mean over space is each tap's weight times the sum of the inputs that the tap meets.

    The sums become further channels, and the dimension is left with one element and one tap.
    """
    (inner,) = term.args
    if not isinstance(op := inner.op, Convolution):
        return
    x, weight = inner.args
    single, _ = split(term, lambda dim, window: dim > 1 and window.outputs == 1 and weight.shape[dim] <= _MOST_TAPS)
    met = {
        dim: [_inputs_met(op, dim, x.shape[dim], tap, window) for tap in range(weight.shape[dim])]
        for dim, window in single.items()
    }
    moved, rest = split(term, lambda dim, _: dim in met and all(met[dim]))
    if moved:
        x = sums(x, {dim: met[dim] for dim in moved}, math.prod(window.size for window in moved.values()))
        op = replace(op, axes=tuple(Axis() if dim in moved else axis for dim, axis in enumerate(op.axes, 2)))
        yield pool(convolve(op, _folded(x, [*moved], 1), _folded(weight, [*moved], int(not op.transposed))), rest)


def _inputs_met(op: Convolution, dim: int, size: int, tap: int, window: Window) -> range:
    axis = op.axes[dim - 2]
    shift = tap * axis.dilation - axis.padding
    if op.transposed:  # input i reaches output i * stride + shift
        first, stop = (-((shift - end) // axis.stride) for end in (window.start, window.stop))
        return range(max(first, 0), min(stop, size))
    first = max(window.start, -(shift // axis.stride))  # output o reads input o * stride + shift
    return range(first * axis.stride + shift, min(window.stop * axis.stride + shift, size), axis.stride)


def _folded(x: Term, dims: Sequence[int], into: int) -> Term:
    order = [*range(into + 1), *dims, *(dim for dim in range(into + 1, len(x.shape)) if dim not in dims)]
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    shape[into] *= math.prod(x.shape[dim] for dim in dims)
    return reshape(permute(x, order), shape)


def pool_before_convolution(term: Term) -> Iterator[Term]:
    """avg_pool(conv(x, w)) -> conv(avg_pool(x), w), with no stride or padding to begin with.

    One tap commutes with the pool. More taps need the mean at every position, and then take the pool's stride.
    """
    (inner,) = term.args
    if not isinstance(op := inner.op, Convolution):
        return
    x, weight = inner.args
    plain = [dim for dim, axis in enumerate(op.axes, 2) if axis._replace(dilation=1) == Axis()]
    moved, rest = split(term, lambda dim, _: dim in plain and (weight.shape[dim] == 1 or not op.transposed))
    axes = list(op.axes)
    for dim, window in moved.items():
        if reach := (weight.shape[dim] - 1) * axes[dim - 2].dilation:
            moved[dim] = window._replace(step=1, outputs=(window.outputs - 1) * window.step + reach + 1)
            axes[dim - 2] = axes[dim - 2]._replace(stride=window.step)
    if moved:
        yield pool(convolve(replace(op, axes=tuple(axes)), pool(x, moved), weight), rest)


def pool_into_kernel(term: Term) -> Iterator[Term]:
    """avg_pool(conv(x, w)) -> conv(x, w widened by the pool's window), with the stride that both make together"""
    (inner,) = term.args
    if not isinstance(op := inner.op, Convolution):
        return
    x, weight = inner.args
    spatial, rest = split(term, lambda dim, window: dim > 1 and window.outputs > 1)
    axes, taps, crops, divisor = list(op.axes), {}, Windows(), 1
    for dim, window in spatial.items():
        widen = _widen_transposed if op.transposed else _widen
        found = widen(axes[dim - 2], x.shape[dim], weight.shape[dim], window) if window.size <= _MOST_TAPS else None
        if found and 0 < len(found[1]) <= _MOST_TAPS and all(found[1]):
            axes[dim - 2], taps[dim], crops[dim], rest[dim] = found
            divisor *= window.size
        else:
            rest[dim] = window
    if taps:
        yield pool(convolve(replace(op, axes=tuple(axes)), pool(x, crops), sums(weight, taps, divisor)), rest)


_Widened = tuple[Axis, list[range], Window, Window]
"""The new settings, the old taps that each new one sums, and the slices of the input and of the output."""


def _widen(axis: Axis, size: int, taps: int, window: Window) -> _Widened | None:
    places = [[tap * axis.dilation + each * axis.stride for each in range(window.size)] for tap in range(taps)]
    spacing = math.gcd(*(place for each in places for place in each)) or 1
    summed = _taps_at(places, range(0, places[-1][-1] + 1, spacing))
    first = window.start * axis.stride - axis.padding
    new = Axis(axis.stride * window.step, max(-first, 0), spacing)
    start, stop = max(first, 0), min(first + (window.outputs - 1) * new.stride + places[-1][-1] + 1, size)
    if stop <= start or new.length(stop - start, len(summed), False) < window.outputs:
        return None  # it would need more padding behind than in front
    return new, summed, Window(start, 1, 1, stop - start), Window(0, 1, 1, window.outputs)


def _widen_transposed(axis: Axis, size: int, taps: int, window: Window) -> _Widened | None:
    """The two strides cancel as far as they can, and only the taps that reach the remaining outputs are kept."""
    places = [[tap * axis.dilation + each for each in range(window.size)] for tap in range(taps)]
    common = math.gcd(axis.stride, window.step)
    first, phase = divmod(axis.padding + window.start + window.size - 1, common)
    summed = _taps_at(places, range(phase, places[-1][-1] + 1, common))
    stride, step = axis.stride // common, window.step // common
    spare = Axis(stride).length(size, len(summed), True) - (first + (window.outputs - 1) * step + 1)
    padding = min(first, spare + stride - 1)  # it crops both ends, and output padding gives back less than a stride
    if padding < 0:
        return None
    new = Axis(stride, padding, 1, max(padding - spare, 0))
    return new, summed, Window(0, 1, 1, size), Window(first - padding, 1, step, window.outputs)


def _taps_at(places: Sequence[Sequence[int]], wanted: range) -> list[range]:
    """For each wanted place, the taps that the window spreads to it. They are evenly spaced."""
    found = ([tap for tap, each in enumerate(places) if place in each] for place in wanted)
    return [range(at[0], at[-1] + 1, at[1] - at[0] if at[1:] else 1) if at else range(0) for at in found]


def fold_scale_into_weights(term: Term) -> Iterator[Term]:
    """mean((conv(x, w) + b) * s, channels) -> mean(conv(x, w * s) + b * s, channels), with a scale for each channel"""
    inner = exposed(term.args[0])
    over_channels, rest = split(term, lambda dim, window: dim == 1 and window.size > 1)
    for index, factor in scalings(inner) if over_channels else ():
        is_per_channel = isinstance(factor, Term) and not is_constant(factor, 1) and factor.numel == factor.shape[1]
        if is_per_channel and (folded := _scaled(inner.args[index], inner, index)):
            yield pool(folded, over_channels | rest)


def _scaled(x: Term, scaling: Term, index: int) -> Term | None:
    """`scaling` with `x` for its operand at `index`, and the factor moved into the weights. None if it cannot be."""

    def scale(operand: Term, shape: Sequence[int], dtype: torch.dtype) -> Term:
        factor = reshape(scaling.args[1 - index], shape)
        return pointwise(scaling.op, [factor, operand] if index else [operand, factor], dtype)

    if x.shape != scaling.shape:
        return None
    # A scaled weight may leave float16's range.
    if isinstance(x.op, Convolution) and x.dtype == scaling.dtype != torch.float16:
        weight, groups, each = x.args[1], x.op.groups, x.shape[1] // x.op.groups
        if x.op.transposed:
            grouped, shape = (groups, weight.shape[0] // groups, each), (groups, 1, each, 1)
        else:
            grouped, shape = (groups, each, weight.shape[1]), (groups, each, 1, 1)
        scaled = scale(reshape(weight, (*grouped, math.prod(weight.shape[2:]))), shape, x.dtype)
        return convolve(x.op, x.args[0], reshape(scaled, weight.shape))
    if not isinstance(x.op, Pointwise):
        return None
    is_sum = target(x) in SUMS and (target(x) not in ADDITIONS | SUBTRACTIONS or len(x.args) == 2)
    for place in range(len(x.args)) if is_sum else dict(scalings(x)):
        if x.dtype == scaling.dtype and (folded := _scaled(x.args[place], scaling, index)):
            args = [scale(arg, scaling.args[1 - index].shape, x.dtype) if is_sum else arg for arg in x.args]
            return pointwise(x.op, [*args[:place], folded, *args[place + 1 :]], x.dtype)
    return None


def convolution_as_product(term: Term) -> Iterator[Term]:
    """A convolution with one tap is a product, which needs no copy if channels lie last or there is one position."""
    op, (x, weight) = term.op, term.args
    assert isinstance(op, Convolution)
    if math.prod(weight.shape[2:]) > 1 or any(axis._replace(dilation=1) != Axis() for axis in op.axes):
        return
    positions, inputs, outputs = math.prod(x.shape[2:]), x.shape[1] // op.groups, term.shape[1] // op.groups
    if positions > 1 and not (isinstance(x.op, Input) and x.op.channels_last and op.groups == 1):
        return
    rank = len(x.shape)
    rows = reshape(permute(x, (0, *range(2, rank), 1)), (x.shape[0] * positions, op.groups, 1, inputs))
    if op.transposed:
        weight = permute(reshape(weight, (op.groups, inputs, outputs)), (0, 2, 1))
    result = dot(rows, reshape(weight, (1, op.groups, outputs, inputs)))
    yield permute(reshape(result, (x.shape[0], *x.shape[2:], term.shape[1])), (0, rank - 1, *range(1, rank - 1)))

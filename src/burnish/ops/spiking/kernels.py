"""Each tensor is read or written once. A thread walks a few neurons through time, with their state in registers.

Tensors are contiguous and seen as [outer, time, inner]. A neuron is one pair of outer and inner indices. They are
launched without fused multiply-adds: a potential is then the reference's to the bit, and so is every spike.

Loops carry no tensors of pointers. Triton would keep those in another layout than the accesses', and convert them
through shared memory at every step.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment"

import math

import triton
import triton.language as tl

_HALF_PI = tl.constexpr(math.pi / 2)


@triton.jit
def _neurons(block, BLOCK: tl.constexpr):
    return block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _first_step(neurons, length, inner):
    """Offsets into a tensor of `length` steps."""
    return neurons // inner * length * inner + neurons % inner


@triton.jit
def _along(steps, inner):
    return tl.cast(steps, tl.int64) * inner


@triton.jit
def _group_of_program(x_ptr, sums_ptr, count, steps, inner, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """Pointers to a group's first frame and to its sum, their mask, and the group's length."""
    blocks = tl.cdiv(count, BLOCK)
    neurons, index = _neurons(tl.program_id(0) % blocks, BLOCK), (tl.program_id(0) // blocks).to(tl.int64)
    frames = x_ptr + _first_step(neurons, steps, inner) + index * GROUP * inner
    sums = sums_ptr + _first_step(neurons, tl.cdiv(steps, GROUP), inner) + index * inner
    return frames, sums, neurons < count, tl.minimum(steps - index * GROUP, GROUP).to(tl.int32)


@triton.jit
def aggregate_forward(x_ptr, sums_ptr, count, steps, inner, beta, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    frames, sums, mask, length = _group_of_program(x_ptr, sums_ptr, count, steps, inner, GROUP, BLOCK)
    total = tl.load(frames, mask).to(tl.float32)
    for step in tl.range(1, length, loop_unroll_factor=3):  # so that a group of four has all its loads in flight
        total = beta * total + tl.load(frames + _along(step, inner), mask).to(tl.float32)
    tl.store(sums, total, mask)


@triton.jit
def aggregate_backward(dx_ptr, dsums_ptr, count, steps, inner, beta, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    frames, sums, mask, length = _group_of_program(dx_ptr, dsums_ptr, count, steps, inner, GROUP, BLOCK)
    grad = tl.load(sums, mask).to(tl.float32)
    for done in range(length):
        tl.store(frames + _along(length - 1 - done, inner), grad, mask)
        grad *= beta


@triton.jit
def _fire(potential, threshold, RESET: tl.constexpr):
    """The spike, and the potential after it."""
    spike = (potential - threshold >= 0).to(tl.float32)
    if RESET == "subtract":
        potential -= threshold * spike
    elif RESET == "zero":
        potential *= 1 - spike
    return spike, potential


@triton.jit
def _through_fire(dspike, dafter, potential, threshold, scale, RESET: tl.constexpr, SURROGATE: tl.constexpr):
    """The gradient of the potential that `_fire` took. The reset depends on the spike, and so on the surrogate."""
    scaled = scale * (potential - threshold)
    if SURROGATE == "arctan":
        fall = 1 + (_HALF_PI * scaled) * (_HALF_PI * scaled)
    else:
        fall = (1 + tl.abs(scaled)) * (1 + tl.abs(scaled))
    if RESET == "subtract":
        dspike -= threshold * dafter
    elif RESET == "zero":
        dspike -= potential * dafter
        dafter *= 1 - _fire(potential, threshold, RESET)[0]
    return dafter + dspike * (0.5 * scale / fall)


@triton.jit
def fire_forward(
    currents_ptr, first_ptr, spikes_ptr, last_ptr, entering_ptr, count, groups, length, inner, decay, last_decay,
    threshold, RESET: tl.constexpr, REPEATS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each current drives REPEATS of the `length` updates. `entering` gets the potential before each group."""
    neurons = _neurons(tl.program_id(0), BLOCK)
    mask = neurons < count
    start, spikes = _first_step(neurons, groups, inner), spikes_ptr + _first_step(neurons, length, inner)
    potential = tl.zeros((BLOCK,), tl.float32)
    if first_ptr is not None:
        potential = tl.load(first_ptr + neurons, mask).to(tl.float32)
    ahead = tl.load(currents_ptr + start, mask)
    for index in range(groups):
        current, at = ahead.to(tl.float32), start + _along(index, inner)
        ahead = tl.load(currents_ptr + at + inner, mask & (index + 1 < groups))  # in flight during this group's steps
        if entering_ptr is not None:
            tl.store(entering_ptr + at, potential, mask)
        leak = tl.where(index + 1 < groups, decay, last_decay)
        for step in range(tl.minimum(length - index * REPEATS, REPEATS)):
            spike, potential = _fire(leak * potential + current, threshold, RESET)
            tl.store(spikes + _along(index * REPEATS + step, inner), spike, mask)
    tl.store(last_ptr + neurons, potential, mask)


@triton.jit
def fire_backward(
    dspikes_ptr, dlast_ptr, currents_ptr, entering_ptr, dcurrents_ptr, dfirst_ptr, count, groups, length, inner, decay,
    last_decay, threshold, scale, RESET: tl.constexpr, SURROGATE: tl.constexpr, REPEATS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """From the last group to the first. A group's potentials are computed again, into registers, and walked back."""
    neurons = _neurons(tl.program_id(0), BLOCK)
    mask = neurons < count
    start, dspikes = _first_step(neurons, groups, inner), dspikes_ptr + _first_step(neurons, length, inner)
    dpotential = tl.load(dlast_ptr + neurons, mask)
    for done in range(groups):
        index = groups - 1 - done
        at = start + _along(index, inner)
        current, potential = tl.load(currents_ptr + at, mask).to(tl.float32), tl.load(entering_ptr + at, mask)
        leak, updates = tl.where(done > 0, decay, last_decay), length - index * REPEATS
        potentials = ()
        for _ in tl.static_range(REPEATS):
            potential = leak * potential + current
            potentials += (potential,)
            potential = _fire(potential, threshold, RESET)[1]
        dcurrent = tl.zeros((BLOCK,), tl.float32)
        for step in tl.static_range(REPEATS - 1, -1, -1):
            dspike = tl.load(dspikes + _along(index * REPEATS + step, inner), mask & (step < updates)).to(tl.float32)
            grad = _through_fire(dspike, dpotential, potentials[step], threshold, scale, RESET, SURROGATE)
            dcurrent += tl.where(step < updates, grad, 0.0)
            dpotential = tl.where(step < updates, leak * grad, dpotential)
        tl.store(dcurrents_ptr + at, dcurrent, mask)
    if dfirst_ptr is not None:
        tl.store(dfirst_ptr + neurons, dpotential, mask)

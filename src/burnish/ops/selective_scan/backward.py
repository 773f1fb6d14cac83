"""The backward, in two kernels. No program waits for another or adds to what another wrote.

With h_t = decay_t * h_{t-1} + step_t * x_t * B_t, the state's gradient is g_t = decay_{t+1} * g_{t+1} + dy_t * C_t.
The first kernel finds what later chunks add to it at the end of each chunk. With that and the saved states, the chunks
are independent, so the second can take many channels through one chunk and sum dB and dC over them in registers.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from burnish.ops.affine_scan import scan
from burnish.ops.selective_scan.tiles import decay, load_biased, load_projection, load_steps, silu, step_sizes


@triton.jit
def _load_dy(dout, z, batch, channel, steps, length):
    """The gradient of the output before its gate."""
    dy = load_steps(dout, batch, channel, steps, length)
    if z is not None:
        dy *= silu(load_steps(z, batch, channel, steps, length))
    return dy


@triton.jit
def selective_boundaries(
    dout, delta, A_ptr, C, z, bias_ptr, leaving_ptr, dim, length, state_count,
    C_VARIES: tl.constexpr, SOFTPLUS: tl.constexpr, STATES: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Writes leaving [batch, dim, chunks, states], the gradient of the state that each chunk hands to the next.

    One program takes one channel of one sequence from its last chunk to its first. It sums tiles, and scans none.
    """
    row = tl.program_id(0).to(tl.int64)
    batch, channel = row // dim, row % dim
    states = tl.arange(0, STATES)[:, None]
    is_state = states < state_count
    rates = tl.load(A_ptr + channel * state_count + states, is_state, 0.0).to(tl.float32)
    chunks = tl.cdiv(length, CHUNK)

    g = tl.zeros((STATES, 1), tl.float32)
    for done in range(chunks):
        chunk = chunks - 1 - done
        tl.store(leaving_ptr + (row * chunks + chunk) * state_count + states, g, is_state)
        steps = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        step = step_sizes(load_biased(delta, bias_ptr, batch, channel, steps, length), steps < length, SOFTPLUS)
        read = load_projection(C, batch, channel, steps, length, states, state_count, C_VARIES)
        direct = _load_dy(dout, z, batch, channel, steps, length) * read
        g = g * decay(tl.sum(step), rates) + tl.sum(direct * decay(tl.cumsum(step, 1), rates), 1, keep_dims=True)


@triton.jit
def _compose_carried(decay_first, carried_first, added_first, decay_second, carried_second, added_second):
    return decay_second * decay_first, decay_second * (carried_first + added_first) + carried_second, added_second


@triton.jit
def _carried(decay, added, state):
    """Every decay_t * h_{t-1}. Taking h_t - added_t for it would cancel to noise where the decay is strong."""
    start = tl.where(tl.arange(0, decay.shape[1])[None, :] == 0, decay * state, 0.0)
    return tl.associative_scan((decay, start, added), 1, _compose_carried)[1]


@triton.jit
def selective_backward(
    dout, u, delta, A_ptr, B, C, D_ptr, z, bias_ptr, entering_ptr, leaving_ptr,
    du_ptr, ddelta_ptr, dA_ptr, dB_ptr, dC_ptr, dD_ptr, dz_ptr, dbias_ptr,
    dim, length, state_count, span, run_size,
    B_VARIES: tl.constexpr, C_VARIES: tl.constexpr, SOFTPLUS: tl.constexpr, STATES: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One program takes one chunk of one sequence, for a run of channels within a `span` that shares B and C.

    du, ddelta and dz are [batch, dim, length]. The others are parts for the caller to sum: dA [batch, dim, chunks,
    states], dD and dbias [batch, dim, chunks], and dB and dC [batch, runs, states, length], or as dA if constant.
    """
    chunks, runs_in_span = tl.cdiv(length, CHUNK), tl.cdiv(span, run_size)
    runs = dim // span * runs_in_span
    chunk, part = tl.program_id(0) % chunks, (tl.program_id(0) // chunks).to(tl.int64)
    batch, run = part // runs, part % runs
    within = run % runs_in_span * run_size
    first = run // runs_in_span * span + within

    states = tl.arange(0, STATES)[:, None]
    steps = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    backwards = chunk * CHUNK + CHUNK - 1 - tl.arange(0, CHUNK)[None, :]
    is_state, is_step = states < state_count, steps < length
    dB, dC = tl.zeros((STATES, CHUNK), tl.float32), tl.zeros((STATES, CHUNK), tl.float32)

    for index in range(tl.minimum(run_size, span - within)):
        channel = first + index
        slot = (batch * dim + channel) * chunks + chunk
        column, line = slot * state_count + states, (batch * dim + channel) * length + steps
        rates = tl.load(A_ptr + channel * state_count + states, is_state, 0.0).to(tl.float32)
        x = load_steps(u, batch, channel, steps, length)
        biased = load_biased(delta, bias_ptr, batch, channel, steps, length)
        step = step_sizes(biased, is_step, SOFTPLUS)
        dy = _load_dy(dout, z, batch, channel, steps, length)
        ahead = load_biased(delta, bias_ptr, batch, channel, backwards + 1, length)
        step_ahead = step_sizes(ahead, backwards + 1 < length, SOFTPLUS)
        entering, leaving = tl.load(entering_ptr + column, is_state, 0.0), tl.load(leaving_ptr + column, is_state, 0.0)
        write = load_projection(B, batch, channel, steps, length, states, state_count, B_VARIES)
        read = load_projection(C, batch, channel, steps, length, states, state_count, C_VARIES)

        added = step * x * write
        carried = _carried(decay(step, rates), added, entering)
        h = carried + added
        g = tl.flip(scan(decay(step_ahead, rates), tl.flip(dy * read, 1), leaving), 1)

        dexponent, dadded = g * carried, tl.sum(g * write, 0, keep_dims=True)
        tl.store(dA_ptr + column, tl.sum(dexponent * step, 1, keep_dims=True), is_state)
        if B_VARIES:
            dB += g * (step * x)
        else:
            tl.store(dB_ptr + column, tl.sum(g * (step * x), 1, keep_dims=True), is_state)
        if C_VARIES:
            dC += h * dy
        else:
            tl.store(dC_ptr + column, tl.sum(h * dy, 1, keep_dims=True), is_state)

        ddelta = tl.sum(dexponent * rates, 0, keep_dims=True) + dadded * x
        if SOFTPLUS:
            ddelta *= tl.sigmoid(biased)
        tl.store(ddelta_ptr + line, ddelta, is_step)
        if bias_ptr is not None:
            tl.store(dbias_ptr + slot, tl.sum(tl.where(is_step, ddelta, 0.0)))

        du, y = dadded * step, tl.sum(h * read, 0, keep_dims=True)
        if D_ptr is not None:
            skip = tl.load(D_ptr + channel).to(tl.float32)
            du, y = du + skip * dy, y + skip * x
            tl.store(dD_ptr + slot, tl.sum(dy * x))
        tl.store(du_ptr + line, du, is_step)
        if z is not None:
            gate = load_steps(z, batch, channel, steps, length)
            slope = tl.sigmoid(gate) * (1 + gate * (1 - tl.sigmoid(gate)))
            tl.store(dz_ptr + line, load_steps(dout, batch, channel, steps, length) * y * slope, is_step)

    tile = (part * state_count + states) * length + steps
    if B_VARIES:
        tl.store(dB_ptr + tile, dB, is_state & is_step)
    if C_VARIES:
        tl.store(dC_ptr + tile, dC, is_state & is_step)

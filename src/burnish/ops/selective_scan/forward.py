"""The forward: one program takes one channel of one sequence from end to end, a chunk at a time."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from burnish.ops.affine_scan import last_column, scan
from burnish.ops.selective_scan.tiles import decay, load_biased, load_projection, load_steps, silu, step_sizes


@triton.jit
def selective_forward(
    u, delta, A_ptr, B, C, D_ptr, z, bias_ptr, out_ptr, last_ptr, entering_ptr, dim, length, state_count,
    B_VARIES: tl.constexpr, C_VARIES: tl.constexpr, SOFTPLUS: tl.constexpr, STATES: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Writes out [batch, dim, length], last [batch, dim, states] and, if given, entering [batch, dim, chunks, states].

    That is the state with which each chunk starts, and all that the backward needs besides the inputs.
    """
    row = tl.program_id(0).to(tl.int64)
    batch, channel = row // dim, row % dim
    states = tl.arange(0, STATES)[:, None]
    is_state = states < state_count
    rates = tl.load(A_ptr + channel * state_count + states, is_state, 0.0).to(tl.float32)
    chunks = tl.cdiv(length, CHUNK)

    state = tl.zeros((STATES, 1), tl.float32)
    for chunk in range(chunks):
        if entering_ptr is not None:
            tl.store(entering_ptr + (row * chunks + chunk) * state_count + states, state, is_state)
        steps = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        x = load_steps(u, batch, channel, steps, length)
        step = step_sizes(load_biased(delta, bias_ptr, batch, channel, steps, length), steps < length, SOFTPLUS)
        write = load_projection(B, batch, channel, steps, length, states, state_count, B_VARIES)
        read = load_projection(C, batch, channel, steps, length, states, state_count, C_VARIES)

        kept = decay(step, rates)
        h = scan(kept, step * x * write, kept * state)
        state = last_column(h)

        y = tl.sum(h * read, 0, keep_dims=True)
        if D_ptr is not None:
            y += tl.load(D_ptr + channel).to(tl.float32) * x
        if z is not None:
            y *= silu(load_steps(z, batch, channel, steps, length))
        tl.store(out_ptr + row * length + steps, y, steps < length)
    tl.store(last_ptr + row * state_count + states, state, is_state)

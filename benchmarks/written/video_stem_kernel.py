"""Model-written. An implicit product in three TF32 passes, whose running sum is kept outside the tensor cores.

They truncate what they add. Triton's `tf32x3` starts each step from zero and adds the result in float32, so that bias
does not grow with the number of taps.
"""

import triton
import triton.language as tl

POSITIONS, TAPS = 128, 32  # of a tile


@triton.jit
def convolve(
    x_ptr, weight_ptr, bias_ptr, out_ptr,
    CHANNELS: tl.constexpr, FRAMES: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    FILTERS: tl.constexpr, DEEP: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
    POSITIONS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    rows: tl.constexpr = HEIGHT - TALL + 1
    columns: tl.constexpr = WIDTH - WIDE + 1
    outputs: tl.constexpr = (FRAMES - DEEP + 1) * rows * columns
    taps: tl.constexpr = CHANNELS * DEEP * TALL * WIDE
    position, filters = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS), tl.arange(0, FILTERS)
    read = tl.minimum(position, outputs - 1)
    corner = (read // (rows * columns) * HEIGHT + read // columns % rows) * WIDTH + read % columns
    x_ptr += tl.program_id(1) * CHANNELS * FRAMES * HEIGHT * WIDTH
    total = tl.zeros((POSITIONS, FILTERS), tl.float32)
    for first in range(0, taps, TAPS):
        tap = first + tl.arange(0, TAPS)
        frame = tap // (DEEP * TALL * WIDE) * FRAMES + tap // (TALL * WIDE) % DEEP
        offset = (frame * HEIGHT + tap // WIDE % TALL) * WIDTH + tap % WIDE
        patches = tl.load(x_ptr + corner[:, None] + offset[None, :], tap[None, :] < taps, 0.0)
        weights = tl.load(weight_ptr + filters[None, :] * taps + tap[:, None], tap[:, None] < taps, 0.0)
        total = tl.dot(patches, weights, total, input_precision="tf32x3")
    total += tl.load(bias_ptr + filters)[None, :]
    out_ptr += (tl.program_id(1) * FILTERS + filters[None, :]) * outputs + position[:, None]
    tl.store(out_ptr, tl.where(total < 0, 0.0, total), position[:, None] < outputs)


def forward(clips, weight, bias):
    """clips: [batch, channels, frames, height, width]. weight: [filters, channels, deep, tall, wide]. Both dense."""
    sizes = [size - window + 1 for size, window in zip(clips.shape[2:], weight.shape[2:], strict=True)]
    out = clips.new_empty(len(clips), len(weight), *sizes)
    grid = (triton.cdiv(sizes[0] * sizes[1] * sizes[2], POSITIONS), len(clips))
    shapes = (*clips.shape[1:], len(weight), *weight.shape[2:])
    convolve[grid](clips, weight, bias, out, *shapes, POSITIONS, TAPS, num_warps=8, num_stages=2)
    return (out,)

"""Model-written. A long filter is a product with a banded matrix, so the tensor cores can apply it.

The signal is cut into rows. A row of the result takes the same row and its two neighbours, each times a square of taps.
"""

import torch
import triton
import triton.language as tl

WIDTH = 64  # of a row: the least that reaches half a filter
ROWS = 64  # of one wgmma


@triton.jit
def square(taps_ptr, shift, TAPS: tl.constexpr, WIDTH: tl.constexpr):
    """[position in the row `shift` rows on, position in the result's row]"""
    tap = TAPS // 2 + shift * WIDTH + tl.arange(0, WIDTH)[:, None] - tl.arange(0, WIDTH)[None, :]
    return tl.load(taps_ptr + tap, (tap >= 0) & (tap < TAPS), 0.0)


@triton.jit
def padded(x_ptr, at, LENGTH: tl.constexpr):
    return tl.load(x_ptr + at, (at >= 0) & (at < LENGTH), 0.0)


@triton.jit
def silu(total):
    return total * tl.sigmoid(total)


@triton.jit
def filter_channel(
    x_ptr, taps_ptr, out_ptr, batch,
    LENGTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    channel, channels = tl.program_id(0), tl.num_programs(0)
    taps_ptr += channel * TAPS
    before, own = square(taps_ptr, -1, TAPS, WIDTH), square(taps_ptr, 0, TAPS, WIDTH)
    after = square(taps_ptr, 1, TAPS, WIDTH)
    tile = tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    TILES: tl.constexpr = LENGTH // (ROWS * WIDTH)
    spoiled = tl.zeros((ROWS,), tl.float32)
    for step in range(batch * TILES):
        start, at = (step // TILES * channels + channel) * LENGTH, step % TILES * ROWS * WIDTH + tile
        total = tl.dot(padded(x_ptr + start, at - WIDTH, LENGTH), before)
        total = tl.dot(padded(x_ptr + start, at, LENGTH), own, total)
        total = tl.dot(padded(x_ptr + start, at + WIDTH, LENGTH), after, total)
        spoiled += tl.sum(total * 0.0, 1)
        tl.store(out_ptr + start + at, silu(total))
    # An infinity times the zeros outside the band spoils too many outputs, so such a channel goes tap by tap.
    if tl.sum(spoiled) != 0.0:
        tl.debug_barrier()
        for step in range(batch * LENGTH // (8 * WIDTH)):
            place = step * 8 * WIDTH + tl.arange(0, 8 * WIDTH)
            starts, exact = (place // LENGTH * channels + channel) * LENGTH, tl.zeros(place.shape, tl.float32)
            for tap in range(TAPS):
                near = padded(x_ptr + starts, place % LENGTH + tap - TAPS // 2, LENGTH)
                exact += near.to(tl.float32) * tl.load(taps_ptr + tap).to(tl.float32)
            tl.store(out_ptr + starts + place % LENGTH, silu(exact))


def forward(signal, taps):
    """signal: [batch, channels, length], dense, and the length divides by 4,096. taps: [channels, 1, at most 129]."""
    batch, channels, length = signal.shape
    out = torch.empty_like(signal)
    filter_channel[(channels,)](signal, taps, out, batch, length, taps.shape[2], ROWS, WIDTH, num_stages=2)
    return (out,)

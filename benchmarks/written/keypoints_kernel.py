"""Model-written. The largest of a square is the largest of its rows' largest: 42 loads a pixel instead of 441."""

import torch
import triton
import triton.language as tl

RADIUS = 10
BLOCK = 1024  # pixels of one map, which stay in L1 while their 21 shifts are read


@triton.jit
def largest_near(x_ptr, pixel, place, size, STRIDE: tl.constexpr, RADIUS: tl.constexpr, inside):
    """Along one axis, on which each pixel is at `place` of `size`. NaN wins, as in PyTorch."""
    largest = tl.full(pixel.shape, float("-inf"), tl.float32)
    for shift in tl.static_range(-RADIUS, RADIUS + 1):
        is_there = inside & (place + shift >= 0) & (place + shift < size)
        near = tl.load(x_ptr + pixel + shift * STRIDE, is_there, float("-inf"))
        largest = tl.maximum(largest, near, propagate_nan=tl.PropagateNan.ALL)
    return largest


@triton.jit
def along_rows(x_ptr, out_ptr, count, WIDTH: tl.constexpr, RADIUS: tl.constexpr, BLOCK: tl.constexpr):
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    largest = largest_near(x_ptr, pixel, pixel % WIDTH, WIDTH, 1, RADIUS, pixel < count)
    tl.store(out_ptr + pixel, largest, pixel < count)


@triton.jit
def along_columns(
    x_ptr, rows_ptr, out_ptr, count,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RADIUS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    largest = largest_near(rows_ptr, pixel, pixel // WIDTH % HEIGHT, HEIGHT, WIDTH, RADIUS, pixel < count)
    x = tl.load(x_ptr + pixel, pixel < count)
    tl.store(out_ptr + pixel, tl.sigmoid(x) * (x == largest).to(tl.float32), pixel < count)


def forward(logits):
    """logits: [batch, maps, height, width], dense."""
    rows, out, count = torch.empty_like(logits), torch.empty_like(logits), logits.numel()
    height, width = logits.shape[2:]
    grid = (triton.cdiv(count, BLOCK),)
    along_rows[grid](logits, rows, count, width, RADIUS, BLOCK)
    along_columns[grid](logits, rows, out, count, height, width, RADIUS, BLOCK)
    return (out,)

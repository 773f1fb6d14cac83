"""Triton functions that run h_t = a_t * h_{t-1} + b_t along the rows of a float32 tile [ROWS, STEPS]."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def _compose(a_first, b_first, a_second, b_second):
    return a_second * a_first, a_second * b_first + b_second


@triton.jit
def scan(a, b, entering):
    """Every h_t. `entering` is a_t * h_{t-1}, of which only the first column is read."""
    is_first = tl.arange(0, a.shape[1])[None, :] == 0
    return tl.associative_scan((a, tl.where(is_first, entering + b, b)), 1, _compose)[1]


@triton.jit
def last_column(tile):
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == tile.shape[1] - 1, tile, 0.0), 1, keep_dims=True)

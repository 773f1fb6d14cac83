"""The definition."""

import math

import torch
from torch import Tensor

from burnish.ops.attention.reference import hide_future, scores_in_runs, softmax, weighted, wide
from burnish.ops.mx_quantize.reference import dequantize, mx_quantize

TILE = 128

RANGE = 256  # a head's largest magnitude, and a row's largest weight, are scaled to at most this
LEAST_PEAK = 2.0**-40  # so that the product of two scales is no zero


def fp8_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = True, scale: float | None = None, precise_tiles: int = 1,
    format: str = "fp8",
) -> Tensor:  # fmt: skip
    """Attention in FP8, with the tiles along the diagonal in the inputs' own precision."""
    if q.numel() == 0:
        return q
    low_q, low_k, low_v = rounded(q, format), rounded(k, format), wide(rounded(v, "fp8"))
    outs, tiles = [], torch.arange(k.shape[1], device=q.device) // TILE
    runs = zip(scores_in_runs(q, k, scale), scores_in_runs(low_q, low_k, scale), strict=True)
    for (rows, precise), (_, low) in runs:
        is_near = (rows[:, None] // TILE - tiles).abs() < precise_tiles
        scores = torch.where(is_near, precise, low)
        weights = softmax(hide_future(rows, scores) if causal else scores)
        far = weights.masked_fill(is_near, 0)
        if q.dtype is not torch.float64:  # which rounds no intermediate result
            unit = far.amax(-1, keepdim=True).clamp(min=LEAST_PEAK) / RANGE
            far = (far / unit).to(torch.float8_e4m3fn).float() * unit
        outs.append(weighted(weights.masked_fill(~is_near, 0), wide(v)) + weighted(far, low_v))
    return torch.cat(outs, 1).to(q.dtype)


def head_scales(x: Tensor) -> Tensor:
    """[batch, heads]: powers of two."""
    peaks = wide(torch.linalg.vector_norm(x, math.inf, (1, 3))).clamp(min=LEAST_PEAK)
    return peaks / (torch.frexp(peaks).mantissa * RANGE)


def rounded(x: Tensor, format: str) -> Tensor:
    """What the format keeps of x, in its dtype."""
    if format != "fp8":
        return dequantize(*mx_quantize(x, format), x.dtype)
    scales = head_scales(x)[:, None, :, None]
    return ((x / scales).to(torch.float8_e4m3fn).to(scales.dtype) * scales).to(x.dtype)

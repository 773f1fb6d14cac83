"""Launches `streamed.cuh`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.codegen.sizes import cdiv, padded
from burnish.ops.attention import tiles
from burnish.ops.attention.reference import scale_of
from burnish.ops.attention.softmax import merge
from burnish.ops.cuda_source import CudaSource

_SOURCE = CudaSource.read("burnish.ops", "four_bit/instructions.cuh", "int4_attention/streamed.cuh")

_ROWS = 8  # the narrow side of a product
_PROCESSORS = 132  # an H100's. Being fixed, it gives every card the same order of sums
_LEAST_STEPS = 2  # of a warp, before the keys are split among blocks and need a second launch


def _as_words(codes: Tensor) -> Tensor:
    """Eight codes to an element. They are copied only if they are not aligned for that."""
    if codes.stride(3) != 1 or any(each % 4 for each in (*codes.stride()[:3], codes.shape[3], codes.storage_offset())):
        whole = codes.new_zeros((*codes.shape[:3], cdiv(codes.shape[3], 4) * 4))
        whole[..., : codes.shape[3]] = codes
        codes = whole
    return codes.view(torch.int32)


def attend(
    warps: int, saves: bool, q: Tensor, k: Tensor, k_scale: Tensor, v: Tensor, v_scale: Tensor, mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:  # fmt: skip
    (batch, queries, heads, dim), (keys, kv_heads), out = q.shape, k.shape[1:3], q.new_empty(q.shape)
    group, channels, rate = heads // kv_heads, max(padded(dim), 64), tiles.rate_of(scale_of(q, scale))
    resident, step = (16, 32) if channels <= 128 else (8, 16)  # warps of a processor, as their registers allow
    warps, jobs = min(warps, resident), batch * kv_heads * cdiv(queries * group, _ROWS)
    splits = max(1, min(_PROCESSORS * resident // (warps * jobs), keys // (warps * step * _LEAST_STEPS)))
    parts, lses = tiles.parts_for(out, splits) if splits > 1 else (None, None)

    if dim % 8 or not q.is_contiguous() or q.data_ptr() % 16:
        q = F.pad(q, (0, -dim % 8)).clone(memory_format=torch.contiguous_format)
    k, v, mask = _as_words(k), _as_words(v), mask if mask is None or mask.stride(2) == 1 else mask.contiguous()
    (k_batch, k_pitch, k_head, _), (v_batch, v_pitch, v_head, _) = k_strides, v_strides = k.stride(), v.stride()
    aligned = math.gcd(4, k.shape[3], *k_strides[:3], *v_strides[:3], k.data_ptr() // 4, v.data_ptr() // 4)
    _SOURCE.launch(
        "attend_streamed", jobs * splits, 32 * warps,
        q, k, k_batch, k_head, v, v_batch, v_head, k_scale, *k_scale.stride()[::2], v_scale, *v_scale.stride()[::2],
        mask, *((0, 0) if mask is None else mask.stride()[:2]), out, parts, lses, queries, keys, splits, rate,
        shared_bytes=4 * warps * _ROWS * (channels + 3), Real=q.dtype, DIM=dim, PADDED=channels, GROUP=group,
        KV_HEADS=kv_heads, K_PITCH=k_pitch, V_PITCH=v_pitch, K_SCALE_PITCH=k_scale.stride(1),
        V_SCALE_PITCH=v_scale.stride(1), ALIGNED_WORDS=aligned, MASKED=mask is not None, TILES=step // 16, WARPS=warps,
        RESIDENT_WARPS=resident,
    )  # fmt: skip
    if parts is not None and lses is not None:
        merge(parts, lses, out, None)
    return [out]

"""Hopper's kernel, in Gluon: one program an SM, in which a warp loads and two warpgroups multiply.

Each warpgroup has 64 rows of the tile and keeps its own pace, so the tensor cores serve one while the other adds a
step's FP8 products to its float32 sums. It takes the tile's columns in panels of 128: two panels' sums and one's
products are 192 registers a thread.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from burnish.codegen.sizes import cdiv
from burnish.ops.scaled_matmul.tiles import DEPTH, along_k, corner, scaling_of

sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6
TEAMS, ROWS, PANEL = gl.constexpr(2), gl.constexpr(64), gl.constexpr(128)
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PANEL.value, 32]))
_SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # a panel's columns, one to a thread
_RING_BYTES = 192 << 10  # which leaves 32 KB for results on their way out


@gluon.jit
def advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def produce(a_desc, b_desc, ring, M, N, K, tiles, PANELS: gl.constexpr):
    """It runs ahead into the next tile while the last one is stored."""
    a_ring, b_ring, full, free = ring
    stage, phase = 0, 1  # a fresh barrier passes a wait for phase 1, so the first round finds every stage free
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, col = corner(tile, M, N, TEAMS * ROWS, PANELS * PANEL)
        for k in range(0, K, DEPTH):
            mbarrier.wait(free.index(stage), phase)
            filled = full.index(stage)
            mbarrier.expect(filled, (TEAMS * ROWS + PANELS * PANEL) * DEPTH)
            for i in gl.static_range(TEAMS):
                tma.async_copy_global_to_shared(a_desc, [row + i * ROWS, k], filled, a_ring.index(TEAMS * stage + i))
            for i in gl.static_range(PANELS):
                tma.async_copy_global_to_shared(b_desc, [col + i * PANEL, k], filled, b_ring.index(PANELS * stage + i))
            stage, phase = advance(stage, phase, full.shape[0])


@gluon.jit
def add_product(sums, a, b):
    if sums.dtype == gl.int32:
        return hopper.warpgroup_mma_wait(0, [hopper.warpgroup_mma(a, b.permute((1, 0)), sums, is_async=True)])
    product = hopper.warpgroup_mma(a, b.permute((1, 0)), gl.zeros_like(sums), use_acc=False, is_async=True)
    return sums + hopper.warpgroup_mma_wait(0, [product])


@gluon.jit
def load_factors(scaling, row, col, M, N, PANELS: gl.constexpr):
    """The scales of a team's rows, and each panel's scales and bias. They take so few registers that they are loaded
    ahead of the tile's products, which hide the wait.
    """
    a_scale_ptr, a_step, b_scale_ptr, b_step, bias_ptr = scaling
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, _SUMS))
    b_scales, biases = (), ()
    for i in gl.static_range(PANELS):
        cols = col + i * PANEL + gl.arange(0, PANEL, _SPREAD)
        b_scales += (gl.load(b_scale_ptr + cols * b_step, cols < N),)
        if bias_ptr is not None:
            biases += (gl.load(bias_ptr + cols, cols < N),)
    return gl.load(a_scale_ptr + rows * a_step, rows < M), b_scales, biases


@gluon.jit
def as_row(spread):
    return gl.convert_layout(spread.to(gl.float32), gl.SliceLayout(0, _SUMS))[None, :]


@gluon.jit
def consume(out_desc, staged, scaling, ring, M, N, K, tiles, PANELS: gl.constexpr, TEAM: gl.constexpr):
    a_ring, b_ring, full, free = ring
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, col = corner(tile, M, N, TEAMS * ROWS, PANELS * PANEL)
        a_scales, b_scales, biases = load_factors(scaling, row + TEAM * ROWS, col, M, N, PANELS)
        first = gl.zeros([ROWS, PANEL], gl.int32 if a_ring.dtype == gl.int8 else gl.float32, _SUMS)
        second = first
        for _ in range(0, K, DEPTH):
            mbarrier.wait(full.index(stage), phase)
            a = a_ring.index(TEAMS * stage + TEAM)
            first = add_product(first, a, b_ring.index(PANELS * stage))
            if PANELS == 2:
                second = add_product(second, a, b_ring.index(PANELS * stage + 1))
            sync_threads()  # one thread arrives for all four warps
            mbarrier.arrive(free.index(stage))
            stage, phase = advance(stage, phase, full.shape[0])

        for i in gl.static_range(PANELS):
            result = (second if i else first).to(gl.float32) * a_scales.to(gl.float32)[:, None] * as_row(b_scales[i])
            if len(biases) > 0:
                result += as_row(biases[i])
            tma.store_wait(0)  # until the last panel has been read
            sync_threads()
            staged.store(result.to(staged.dtype))
            hopper.fence_async_shared()
            sync_threads()
            tma.async_copy_shared_to_global(out_desc, [row + TEAM * ROWS, col + i * PANEL], staged)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "tiles"])
def multiply_persistently(
    a_desc, b_desc, out_desc, scaling, M, N, K, tiles, PANELS: gl.constexpr, STAGES: gl.constexpr
):
    a_ring = gl.allocate_shared_memory(a_desc.dtype, [TEAMS * STAGES, ROWS, DEPTH], a_desc.layout)
    b_ring = gl.allocate_shared_memory(b_desc.dtype, [PANELS * STAGES, PANEL, DEPTH], b_desc.layout)
    staged = gl.allocate_shared_memory(out_desc.dtype, [TEAMS, ROWS, PANEL], out_desc.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=TEAMS)
    ring = a_ring, b_ring, full, free
    gl.warp_specialize(
        [
            (consume, (out_desc, staged.index(0), scaling, ring, M, N, K, tiles, PANELS, gl.constexpr(0))),
            (consume, (out_desc, staged.index(1), scaling, ring, M, N, K, tiles, PANELS, gl.constexpr(1))),
            (produce, (a_desc, b_desc, ring, M, N, K, tiles, PANELS)),
        ],
        [4, 1],
        [240, 24],
    )


def _described(matrix: Tensor, *box: gl.constexpr) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * matrix.itemsize, rank=2)
    return TensorDescriptor.from_tensor(matrix, [side.value for side in box], layout)


def forward(
    panels: int, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> list[Tensor]:
    out, scaling = a.new_empty((*a.shape[:-1], b.shape[1]), dtype=out_dtype), scaling_of(a_scale, b_scale, bias)
    a, b = along_k(a), along_k(b.T)
    (m, k), n, rows, cols = a.shape, len(b), TEAMS.value * ROWS.value, panels * PANEL.value
    tiles = cdiv(m, rows) * cdiv(n, cols)
    processors = torch.cuda.get_device_properties(a.device).multi_processor_count if a.is_cuda else 2
    multiply_persistently[(min(tiles, processors),)](
        _described(a, ROWS, DEPTH), _described(b, PANEL, DEPTH), _described(out.view(m, n), ROWS, PANEL), scaling,
        m, n, k, tiles, panels, _RING_BYTES // ((rows + cols) * DEPTH.value), num_warps=4,
    )  # fmt: skip
    return [out]

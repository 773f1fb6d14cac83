"""For Hopper's kernels in Gluon: a ring of keys and values in shared memory, which a warp fills for two teams.

A team is a warpgroup. A program's steps go round the stages, and each team takes them in order.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from burnish.ops.attention import tiles
from burnish.ops.attention.softmax import weigh

sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6
TEAMS = gl.constexpr(2)
HALF_DEPTH = gl.constexpr(16)  # of a product's instruction
_WIDEST_SWIZZLE = 128  # bytes


def described(tensor: Tensor, tokens: int, channels: int) -> TensorDescriptor:
    """As `tiles.described`, with the layout that a tile has in shared memory."""
    plain = tiles.described(tensor, tokens, channels)
    layout = gl.NVMMASharedLayout(min(_WIDEST_SWIZZLE, channels * tensor.itemsize), 8 * tensor.itemsize, rank=4)
    return TensorDescriptor(plain.base, plain.shape, plain.strides, plain.block_shape, layout)


@gluon.constexpr_function
def sums_layout(columns, depth):
    """Of a team's product, whose instructions take `depth` terms at a time."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.jit
def buffers_for(X, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(X.dtype, [COUNT] + X.block_type.shape, X.layout)  # noqa: RUF005


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    found = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(found.index(i), count=ARRIVALS)
    return found


@gluon.jit
def new_ring(K, V, STAGES: gl.constexpr):
    """Its stages also serve other descriptors whose tiles have as many bytes, and rows that are no wider."""
    return buffers_for(K, STAGES), buffers_for(V, STAGES), barriers(STAGES, 1), barriers(STAGES, TEAMS)


@gluon.jit
def matrix(buffer, X):
    """The tile of X that lies in this buffer, in two dimensions."""
    layout: gl.constexpr = gl.NVMMASharedLayout(X.layout.swizzle_byte_width, X.dtype.primitive_bitwidth)
    return buffer._reinterpret(X.dtype, [X.block_type.shape[2], X.block_type.shape[3]], layout)


@gluon.jit
def copy(X, corner, landed, buffer):
    tma.async_copy_global_to_shared(X, corner, landed, buffer._reinterpret(X.dtype, X.block_type.shape, X.layout))


@gluon.jit
def _stage(buffers, step):
    return buffers.index(step % buffers.shape[0])


@gluon.jit
def fill(ring, step, K, k_corner, V, v_corner):
    """A fresh barrier passes a wait for phase 1, so the first round finds every stage free."""
    keys, values, full, free = ring
    mbarrier.wait(_stage(free, step), (step // free.shape[0] & 1) ^ 1)
    mbarrier.expect(_stage(full, step), K.block_type.nbytes + V.block_type.nbytes)
    copy(K, k_corner, _stage(full, step), _stage(keys, step))
    copy(V, v_corner, _stage(full, step), _stage(values, step))


@gluon.jit
def await_step(ring, step):
    _, _, full, _ = ring
    mbarrier.wait(_stage(full, step), step // full.shape[0] & 1)


@gluon.jit
def keys_of(ring, step, K):
    """[channels, keys]"""
    return matrix(_stage(ring[0], step), K).permute((1, 0))


@gluon.jit
def values_of(ring, step, V):
    return matrix(_stage(ring[1], step), V)


@gluon.jit
def release(ring, step):
    """One thread arrives for the team, once all four warps are here. Steps before the first are passed over."""
    sync_threads()
    mbarrier.arrive(_stage(ring[3], gl.maximum(step, 0)), pred=step >= 0)


@gluon.jit
def by_rows_of(x, tile):
    """Every product spreads its rows over the threads alike, so nothing moves."""
    return gl.convert_layout(x, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)


@gluon.jit
def scores_of(q, ring, step, K):
    """In half precision."""
    ROWS: gl.constexpr = q.shape[0]
    KEYS: gl.constexpr = K.block_type.shape[2]
    unused = gl.zeros([ROWS, KEYS], gl.float32, sums_layout(KEYS, HALF_DEPTH))
    await_step(ring, step)
    scoring = hopper.warpgroup_mma(q, keys_of(ring, step, K), unused, use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, [scoring])


@gluon.jit
def absorb(state, scores, rate, v):
    """As in `softmax.py`, for values of half precision in shared memory."""
    sums, top, total = state
    weights, decay, top = weigh(top, scores, rate, 0.0)
    operand = gl.convert_layout(weights.to(v.dtype), gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)
    summing = hopper.warpgroup_mma(operand, v, sums * by_rows_of(decay, sums)[:, None], is_async=True)
    total = total * decay + gl.sum(weights, 1)
    return hopper.warpgroup_mma_wait(0, [summing]), top, total


@gluon.jit
def sweep(state, q, K, V, ring, step, start, stop, rate, ends):
    """Absorbs the keys from `start` to `stop`, which begin at this step. Each row sees those before its end."""
    KEYS: gl.constexpr = K.block_type.shape[2]
    for first in range(start, stop, KEYS):
        scores = scores_of(q, ring, step, K)
        keys = first + gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(keys[None, :] < ends[:, None], scores, float("-inf"))
        state = absorb(state, scores, rate, values_of(ring, step, V))
        release(ring, step)
        step += 1
    return state


@gluon.jit
def place_of(tokens, heads, group, ROWS: gl.constexpr):
    """The batch, head and first token of a program.

    Heads that share keys run side by side. Late tiles have most to do under a causal mask, so they lead.
    """
    count, kv_heads, job = gl.cdiv(tokens, ROWS), heads // group, gl.program_id(0) // group
    sequence = job // count
    head = sequence % kv_heads * group + gl.program_id(0) % group
    return sequence // kv_heads, head, (count - 1 - job % count) * ROWS


@gluon.jit
def store_mean(state, out_ptr, place, tokens, heads, DIM: gl.constexpr):
    """Into out [batch, tokens, heads, DIM], 16 bytes a thread. A row that saw no key gets zeros."""
    sums, total = state[0], by_rows_of(state[2], state[0])
    batch, head, first = place
    LANES: gl.constexpr = sums.shape[1] // 8
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0])
    mean = (sums * (1.0 / gl.where(total == 0.0, 1.0, total))[:, None]).to(out_ptr.dtype.element_ty)
    positions = first + gl.arange(0, sums.shape[0], gl.SliceLayout(1, LINES))[:, None]
    cols = gl.arange(0, sums.shape[1], gl.SliceLayout(0, LINES))[None, :]
    rows = (batch.to(gl.int64) * tokens + positions) * heads + head
    gl.store(out_ptr + rows * DIM + cols, gl.convert_layout(mean, LINES), (positions < tokens) & (cols < DIM))

"""Gluon's names for a generated attention kernel, on Triton's interpreter and the scheduler of `gluon_on_cpu.py`.

Layouts are ignored, since the compiler checks them. Shared memory holds NaN until something is stored, and while a copy
is on its way.
"""

import math
import threading
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle
from triton.tools import tensor_descriptor

from support.gluon_on_cpu import CountingBarrier, Machine, _ignore, _wait_for_products

__all__ = ["TensorDescriptor", "gl", "gluon", "hopper", "mbarrier", "tma"]

_machine = Machine(0)


def _number(value):
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value)


def _values(tile):
    return torch.tensor(tile.to(tl.float32).handle.data)


def _tile(values, dtype):
    return tl.tensor(TensorHandle(values.numpy().copy(), tl.float32), tl.block_type(tl.float32, [*values.shape])).to(
        dtype
    )


class Buffer:
    def __init__(self, values, dtype):
        self.values, self.dtype = values, dtype

    def index(self, slot):
        assert _number(slot) >= 0
        return Buffer(self.values[_number(slot)], self.dtype)

    def _reinterpret(self, dtype, shape, layout):
        return Buffer(self.values.view([*map(_number, shape)]), dtype)

    def permute(self, order):
        return Buffer(self.values.T, self.dtype)

    def load(self, layout=None):
        return _tile(self.values, self.dtype)

    def store(self, tile):
        assert tile.dtype == self.dtype
        self.values.copy_(_values(tile))


def _allocate(dtype, shape, layout):
    dtype, shape = tl.core._unwrap_if_constexpr(dtype), [*map(_number, shape)]
    if dtype == tl.int64:
        found = [CountingBarrier() for _ in range(shape[0])]
        return SimpleNamespace(index=lambda slot: found[_number(slot)])
    return Buffer(torch.full(shape, math.nan), dtype)


def _copy(desc, corner, barrier, buffer):
    values = _values(desc.load(corner))

    def land():
        buffer.values.copy_(values)
        barrier.change(0, -values.numel() * desc.dtype.primitive_bitwidth // 8)

    buffer.values.fill_(math.nan)
    _machine.copies.append(land)


def _multiply(left, right, sums, use_acc=True, is_async=True):
    """What it reads from shared memory must stay as it is until it is waited for."""
    bits = [each.values.view(torch.int32) for each in (left, right) if isinstance(each, Buffer)]
    threading.current_thread().products.append([(SimpleNamespace(load=each.clone), each.clone()) for each in bits])
    product = (left.values if isinstance(left, Buffer) else _values(left)) @ right.values
    return _tile(_values(sums) + product if use_acc else product, tl.float32)


def _wait(barrier, phase):
    awaited = _number(phase)
    threading.current_thread().pause(lambda: barrier.phase != awaited)


def _arrive(barrier):
    barrier.change(1, 0)
    threading.current_thread().pause()


def TensorDescriptor(tensor, shape, strides, box, layout):
    return tensor_descriptor.TensorDescriptor(tensor, shape, strides, box)


tl.tensor_descriptor.layout = None
tl.constexpr.__rmod__ = lambda right, left: left % right.value  # a loop's counter is a plain int here
tl.tuple.__radd__ = lambda right, left: (*left, *right)
gluon = SimpleNamespace(jit=triton.jit)
gl = SimpleNamespace(
    **dict.fromkeys(["BlockedLayout", "DotOperandLayout", "NVMMADistributedLayout", "NVMMASharedLayout"], _ignore),
    SliceLayout=_ignore,
    allocate_shared_memory=_allocate,
    arange=lambda start, stop, layout: tl.arange(start, stop),
    barrier=_ignore,
    convert_layout=lambda tile, layout, assert_trivial: tile,
    full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
    warp_specialize=_machine.specialize,
    zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
)
hopper = SimpleNamespace(fence_async_shared=_ignore, warpgroup_mma=_multiply, warpgroup_mma_wait=_wait_for_products)
mbarrier = SimpleNamespace(
    MBarrierLayout=_ignore,
    init=lambda barrier, count: barrier.start(_number(count)),
    arrive=_arrive,
    expect=lambda barrier, count: barrier.change(1, _number(count)),
    wait=_wait,
)
tma = SimpleNamespace(async_copy_global_to_shared=_copy)

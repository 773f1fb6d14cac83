"""Runs the source of a persistent half-precision matmul on the CPU, with its partitions interleaved at random.

Gluon has no interpreter. This models what the kernel's protocol rests on: a barrier tells only the parity of its phase,
a load lands at any later time, a wgmma or a store reads its buffers at any time until it is waited for, and a tile lies
in shared memory as panels. A partition is one thread here, so races among its own warps are not seen.
"""

import math
import random
import re
import threading
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import torch.nn.functional as F

from burnish.core.tensors import TensorSpec

PANEL = 64  # half-precision elements in the widest swizzled row


class Barrier:
    def __init__(self):
        self.phase, self.awaited_bytes = 0, 0

    def arrive(self, pred=True):
        self.phase ^= bool(pred)

    def expect(self, count):
        assert not self.awaited_bytes, "a stage is filled twice at once"
        self.awaited_bytes = count

    def receive(self, count):
        self.awaited_bytes -= count
        self.arrive(self.awaited_bytes == 0)


class CountingBarrier:
    def start(self, count):
        self.count, self.arrivals, self.awaited_bytes, self.phase = count, 0, 0, 0

    def change(self, arrivals, awaited_bytes):
        self.arrivals, self.awaited_bytes = self.arrivals + arrivals, self.awaited_bytes + awaited_bytes
        assert self.arrivals <= self.count, "a stage is filled twice at once"
        if (self.arrivals, self.awaited_bytes) == (self.count, 0):
            self.arrivals, self.phase = 0, self.phase ^ 1


class Buffer:
    """A matrix in shared memory, which starts at the first element of `memory`."""

    def __init__(self, memory, shape, panel, transposed=False):
        self.memory, self.shape, self.panel, self.transposed = memory, shape, panel, transposed
        self.dtype = memory.dtype

    def index(self, slot):
        assert 0 <= slot * self.shape[0] * self.shape[1] < len(self.memory)
        return Buffer(self.memory[slot * self.shape[0] * self.shape[1] :], self.shape, self.panel)

    def permute(self, order):
        return Buffer(self.memory, self.shape, self.panel, transposed=True)

    def _panels(self):
        rows, cols = self.shape
        return self.memory[: rows * cols].view(cols // self.panel, rows, self.panel).transpose(0, 1)

    def load(self, layout=None):
        matrix = self._panels().reshape(self.shape).float()
        return matrix.T if self.transposed else matrix

    def store(self, matrix):
        self._panels().copy_(matrix.reshape(self.shape[0], -1, self.panel))

    def _keep_alive(self):
        pass


class Descriptor:
    def __init__(self, tensor, shape, strides, box, layout):
        self.tensor, self.box = tensor.as_strided(shape, strides), box[1:]

    def part(self, corner):
        return self.tensor[corner[0], corner[1] :, corner[2] :][: self.box[0], : self.box[1]]

    def ring(self, count):
        return _allocate(self.tensor.dtype, [count, *self.box], None)


class Pointer:
    """An access takes time, in which the other partitions run."""

    def __init__(self, tensor, offsets=0):
        self.tensor, self.offsets = tensor, offsets

    def __add__(self, offsets):
        return Pointer(self.tensor, self.offsets + offsets)

    def _places(self, mask):
        threading.current_thread().pause()
        memory = self.tensor.as_strided([TensorSpec.of(self.tensor).span], [1])
        return memory, *torch.broadcast_tensors(torch.as_tensor(self.offsets), torch.as_tensor(mask))

    def load(self, mask=True):
        memory, offsets, mask = self._places(mask)
        return memory[offsets * mask]

    def store(self, tile, mask):
        memory, offsets, mask = self._places(mask)
        memory[offsets[mask]] = tile[mask]


def _allocate(dtype, shape, layout):
    if dtype is torch.int64:
        return SimpleNamespace(index=[Barrier() for _ in range(shape[0])].__getitem__)
    return Buffer(torch.full([math.prod(shape)], torch.nan, dtype=dtype), shape[1:], min(PANEL, shape[2]))


class Partition(threading.Thread):
    """Runs only between `resume` and its next `pause`."""

    def __init__(self, function, args):
        super().__init__(daemon=True)
        self.call, self.ready, self.error = partial(function, *args), lambda: True, None
        self.products, self.stores = [], []
        self._going, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self.start()

    def run(self):
        self._going.acquire()
        try:
            self.call()
        except Exception as error:
            self.error = error
        self.ready = None
        self._paused.release()

    def pause(self, ready=lambda: True):
        self.ready = ready
        self._paused.release()
        self._going.acquire()
        if self.error:
            raise self.error

    def resume(self):
        self._going.release()
        self._paused.acquire()


class Machine:
    def __init__(self, seed):
        self.random, self.copies, self.program, self.programs = random.Random(seed), [], 0, 0

    def launch(self, site, kernel, programs, *args, **options):
        self.programs = programs
        for self.program in range(programs):
            kernel(*(Pointer(each) if torch.is_tensor(each) else each for each in args))

    def specialize(self, calls, warps, registers):
        """Each partition, and the copy engine, gets a speed of its own."""
        partitions = [Partition(*each) for each in calls]
        speeds = {each: 30 ** self.random.random() for each in (*partitions, None)}
        try:
            while any(each.ready for each in partitions):
                able = [each for each in partitions if each.ready and each.ready()] + [None] * bool(self.copies)
                assert able, "deadlock"
                if chosen := self.random.choices(able, [speeds[each] for each in able])[0]:
                    chosen.resume()
                    if chosen.error:
                        raise chosen.error
                else:
                    self.copies.pop(self.random.randrange(len(self.copies)))()
            assert not self.copies and not any(each.stores for each in partitions), "a copy outlives its program"
        finally:
            for each in (each for each in partitions if each.ready):
                each.error = RuntimeError("abandoned")
                each.resume()

    def load(self, desc, corner, barrier, buffer):
        def land():
            part = desc.part(corner)
            buffer.store(F.pad(part, (0, desc.box[1] - part.shape[1], 0, desc.box[0] - part.shape[0])))
            barrier.receive(2 * desc.box[0] * desc.box[1])

        buffer.store(torch.full(desc.box, torch.nan))
        self.copies.append(land)


def _multiply(left, right, sums, is_async):
    operands = [(each, each.load()) for each in (left, right)]
    threading.current_thread().products.append(operands)
    return sums + operands[0][1] @ operands[1][1]


def _wait_for_products(pending, deps):
    (partition := threading.current_thread()).pause()
    while len(partition.products) > pending:
        assert all(torch.equal(each.load(), seen) for each, seen in partition.products.pop(0)), "a stage is not ready"
    return deps[0] if len(deps) == 1 else deps


def _wait_for_stores(pending):
    stores = threading.current_thread().stores
    while len(stores) > pending:
        part, buffer = stores.pop(0)
        part.copy_(buffer.load()[: part.shape[0], : part.shape[1]])


def _arrive(barrier, pred=True):
    barrier.arrive(pred)
    threading.current_thread().pause()


def _ignore(*_, **__):
    pass


def _same(value=None, **_):
    return _same if value is None else value


def run(source, *inputs, seed):
    machine, space = Machine(seed), SimpleNamespace
    gl = space(
        **dict.fromkeys(["BlockedLayout", "NVMMADistributedLayout", "SliceLayout", "barrier"], _ignore),
        **{name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "int64", "exp")},
        int1=torch.bool,
        **dict.fromkeys(["constexpr", "to_tensor", "jit"], _same),
        NVMMASharedLayout=Mock(),
        allocate_shared_memory=_allocate,
        load=Pointer.load,
        store=Pointer.store,
        arange=lambda start, stop, layout: torch.arange(start, stop),
        minimum=min,
        num_programs=lambda axis: machine.programs,
        program_id=lambda axis: machine.program,
        static_range=range,
        warp_specialize=machine.specialize,
        where=lambda condition, yes, no: yes if condition else no,
        zeros=lambda shape, dtype, layout: torch.zeros(shape),
    )
    names = {"torch": torch, "TensorDescriptor": Descriptor} | dict.fromkeys(["gl", "tl", "gluon", "triton"], gl)
    names["mbarrier"] = space(
        MBarrierLayout=_ignore,
        init=_ignore,
        arrive=_arrive,
        expect=Barrier.expect,
        wait=lambda barrier, phase: threading.current_thread().pause(lambda: barrier.phase != phase),
    )
    names["tma"] = space(
        async_copy_global_to_shared=machine.load,
        async_copy_shared_to_global=lambda desc, at, buffer: threading.current_thread().stores.append(
            (desc.part(at), buffer)
        ),
        store_wait=_wait_for_stores,
    )
    names["hopper"] = space(
        fence_async_shared=_ignore,
        warpgroup_mma=_multiply,
        warpgroup_mma_init=_same,
        warpgroup_mma_wait=_wait_for_products,
    )
    exec(re.sub(r"^(from|import) .*", "", source, flags=re.MULTILINE), names)
    names |= {  # in place of those that deal in layouts
        "launch": machine.launch,
        "allocate_ring": Descriptor.ring,
        "as_matrix": lambda buffer, *shape: Buffer(buffer.memory, shape, buffer.panel),
        "as_matrices": lambda buffer, *shape: Buffer(buffer.memory, shape, buffer.panel),
        "as_pieces": lambda held: Buffer(held.memory, (names["PIECE_ROWS"], names["STRIP"]), held.panel),
        "cut": lambda tile, wide: tile.split(names["STRIP"], 1),
    }
    return names["forward"](*inputs)

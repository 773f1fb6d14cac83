"""Runs the attention kernels that are built on `ring.py` on the CPU, with the scheduler of `gluon_on_cpu.py`.

Their functions are rebound to a Gluon made of PyTorch. Layouts are ignored, since the compiler checks them.
"""

import threading
from functools import partial
from types import FunctionType, SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
import triton.language as tl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from burnish.ops.attention import ring, softmax
from burnish.ops.block_sparse_attention import teams
from burnish.ops.block_sparse_attention.cases import loud_and_quiet
from burnish.ops.declaration import Sampler
from burnish.ops.fp8_attention import narrowing, overlapped, reference
from burnish.ops.registration import OPS
from burnish.ops.trial import Trial

from support.gluon_on_cpu import CountingBarrier, Machine, _ignore, _wait_for_products

FP8 = torch.float8_e4m3fn
KERNELS = {
    "fp8_attention": (overlapped, "attend_overlapped"),
    "block_sparse_attention": (teams, "attend_above_in_teams"),
}


class Tile(torch.Tensor):
    type = SimpleNamespace(layout=None)

    def __iadd__(self, other):
        return self + other

    def split(self):
        return self.unbind(-1)


class Buffer:
    """A view of shared memory, whose bytes are those of NaN until something is stored."""

    def __init__(self, tensor):
        self.tensor, self.dtype, self.shape = tensor, tensor.dtype, tensor.shape

    def index(self, slot):
        assert slot >= 0
        return Buffer(self.tensor[slot])

    def _reinterpret(self, dtype, shape, layout):
        return Buffer(self.tensor.view(-1).view(dtype).view(shape))

    def permute(self, order):
        return Buffer(self.tensor.permute(order))

    def load(self, layout=None):
        return self.tensor.to(torch.float32, copy=True).as_subclass(Tile)


class Pointer:
    def __init__(self, tensor, offset=0):
        self.tensor, self.offset, self.dtype = tensor.view(-1), offset, SimpleNamespace(element_ty=tensor.dtype)

    def __add__(self, offset):
        return Pointer(self.tensor, self.offset + offset)

    def store(self, tile, mask):
        self.tensor[self.offset[mask]] = tile[mask]


class Descriptor:
    layout = SimpleNamespace(swizzle_byte_width=None)

    def __init__(self, plain):
        self.tensor, self.dtype, box = plain.base, plain.base.dtype, plain.block_shape
        self.block_type = SimpleNamespace(shape=box, nbytes=box[2] * box[3] * self.dtype.itemsize)


def _allocate(dtype, shape, layout, value=None):
    if dtype is torch.int64:
        return SimpleNamespace(index=[CountingBarrier() for _ in range(shape[0])].__getitem__, shape=shape)
    return Buffer(torch.full(shape, torch.nan).to(dtype) if value is None else value)


def _copy(machine, desc, corner, barrier, buffer):
    batch, head, row, _ = map(int, corner)
    rows, cols = desc.block_type.shape[2:]
    part = desc.tensor[batch, head, row : row + rows].float()

    def land():
        buffer.tensor.copy_(F.pad(part, (0, cols - part.shape[1], 0, rows - len(part))))
        barrier.change(0, -desc.block_type.nbytes)

    buffer.tensor.view(torch.uint8).fill_(255)
    machine.copies.append(land)


def _multiply(left, right, sums, use_acc=True, is_async=True):
    threading.current_thread().products.append([(each, each.load()) for each in (left, right) if type(each) is Buffer])
    product = (left.load() if type(left) is Buffer else left.float()) @ right.load()
    return sums + product if use_acc else product


def _arrive(barrier, pred=True):
    barrier.change(int(pred), 0)
    threading.current_thread().pause()


def _assemble(text, constraints, args, dtype, is_pure, pack):
    """Either of the two pieces in `overlapped.py`: one packs four bytes, and one takes them apart."""
    if dtype is torch.int32:
        return torch.stack(args, -1).to(FP8).view(torch.int32)[..., 0]
    return args[0][:, ::pack].contiguous().view(FP8)


def _language(machine):
    def tile(function):
        return lambda *args: function(*args).as_subclass(Tile)

    def tensors(function):
        return lambda *args: function(*map(torch.as_tensor, args))

    return SimpleNamespace(
        **dict.fromkeys(["BlockedLayout", "DotOperandLayout", "NVMMASharedLayout", "SliceLayout"], _ignore),
        **{name: getattr(torch, name) for name in ("float32", "int32", "int64", "exp2", "sum")},
        **{name: tensors(getattr(torch, name)) for name in ("maximum", "minimum", "where")},
        allocate_shared_memory=_allocate,
        arange=tile(lambda start, stop, layout: torch.arange(start, stop)),
        cdiv=lambda size, step: (size + step - 1) // step,
        constexpr=lambda value: value,
        convert_layout=lambda value, layout, assert_trivial=False: value,
        div_rn=torch.div,
        float8e4nv=FP8,
        full=tile(lambda shape, value, dtype, layout: torch.full(shape, value, dtype=dtype)),
        inline_asm_elementwise=_assemble,
        join=lambda *pair: torch.stack(pair, -1),
        load=lambda pointer: pointer.tensor[pointer.offset],
        max=torch.amax,
        program_id=tile(lambda axis: torch.tensor(machine.program)),
        static_range=range,
        store=Pointer.store,
        warp_specialize=machine.specialize,
        zeros=tile(lambda shape, dtype, layout: torch.zeros(shape)),
    )


def _rebound(module, name, machine):
    gl = _language(machine)
    names = {}
    for source in (softmax, narrowing, ring, module):
        for key, each in vars(source).items():
            is_kernel = isinstance(getattr(each, "fn", None), FunctionType)
            names[key] = FunctionType(each.fn.__code__, names) if is_kernel else tl.core._unwrap_if_constexpr(each)
    names |= {"gl": gl, "tl": gl, "sums_layout": _ignore, "sync_threads": _ignore, "pinned": lambda x: x}
    names["matrix"] = lambda buffer, X: buffer._reinterpret(X.dtype, X.block_type.shape[2:], None)
    names["scale_at"] = lambda at: reference.head_scales(gl.load(at).view(torch.float32).expand(1, 1, 1, 1))[0, 0]
    names["tma"] = SimpleNamespace(async_copy_global_to_shared=partial(_copy, machine))
    names["mbarrier"] = SimpleNamespace(
        MBarrierLayout=_ignore,
        init=CountingBarrier.start,
        arrive=_arrive,
        expect=lambda barrier, count: barrier.change(1, count),
        wait=lambda barrier, phase: threading.current_thread().pause(lambda: barrier.phase != phase),
    )
    names["hopper"] = SimpleNamespace(
        fence_async_shared=_ignore, warpgroup_mma=_multiply, warpgroup_mma_wait=_wait_for_products
    )
    return names[name]


def _launch(machine, kernel, programs, *args, num_warps):
    wrap = {TensorDescriptor: Descriptor, torch.Tensor: Pointer}
    machine.launch(None, kernel, programs, *(wrap[type(each)](each) if type(each) in wrap else each for each in args))


def fault(name, kernel, sizes, options, device):
    """Of a kernel in Gluon, whose other launches are interpreted. On a GPU it runs as it is."""
    op, (module, entry), machine = OPS[name].op, KERNELS[name], Machine(sizes[1])
    drawn = loud_and_quiet(*sizes)(Sampler.seeded(0, torch.device(device))) | options
    drawn["v"] = drawn["v"] * torch.arange(1, sizes[3] + 1, device=device)[:, None]  # so that the heads' scales differ
    trial = Trial(op, op.bound({key: each for key, each in drawn.items() if key in op.names}))
    forward = partial(next(each for each in op.kernels if each.name == kernel).forward, False)
    if device == "cuda":
        return trial.check(forward, False).fault
    emulated = mock.MagicMock()
    emulated.__getitem__.side_effect = lambda grid: partial(_launch, machine, function, *grid)
    function = _rebound(module, entry, machine)
    with mock.patch.object(module, entry, emulated):
        return trial.check(forward, False).fault

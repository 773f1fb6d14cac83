"""The declarations, and the functions that users call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype
from burnish.ops.bf16_codec import launch, reference
from burnish.ops.bf16_codec.cases import PACK_CASES, UNPACK_CASES
from burnish.ops.bf16_codec.layout import HEADER, MAGIC, VERSION, Layout
from burnish.ops.declaration import Kernel, Op, memory_bound
from burnish.ops.registration import register


def bf16_pack(x: Tensor) -> tuple[Tensor, Tensor]:
    """Compresses each row of `x` [messages, count] without loss, and without a host sync.

    It gives uint8 [messages, capacity], and int64 [messages]: how many bytes of each row are its message. The other
    bytes are zero. The capacity depends on `count` alone, and is at most 1.004 times a row's bytes, plus 64.

    >>> data, sizes = burnish.ops.bf16_pack(torch.ones(2, 4096, dtype=torch.bfloat16))
    >>> data.shape, sizes.tolist()
    (torch.Size([2, 8256]), [5696, 5696])
    """
    data, sizes = _PACK(x)
    return data, sizes


def bf16_unpack(data: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Restores bf16 [messages, count] from rows that each begin with a message, without a host sync.

    It also gives bool [messages]: whether a message's header and structure were intact. What cannot be decoded is NaN.

    >>> data, sizes = burnish.ops.bf16_pack(torch.tensor([[1.5, -2.0]], dtype=torch.bfloat16))
    >>> burnish.ops.bf16_unpack(data, 2)
    (tensor([[ 1.5000, -2.0000]], dtype=torch.bfloat16), tensor([True]))
    """
    x, intact = _UNPACK(data, count)
    return x, intact


def bf16_compress(x: Tensor) -> Tensor:
    """One message, as a uint8 vector, with the values of `x` but not its shape. It waits for the device."""
    data, sizes = bf16_pack(x.reshape(1, -1))
    return data[0, : int(sizes)].clone()  # a view would hold the whole buffer, and `torch.save` would write it


def bf16_decompress(data: Tensor) -> Tensor:
    """The values of one message, as a vector. It waits for the device, and raises for a broken message."""
    require_dtype([torch.uint8], data=data)
    require_dimensions("[bytes]", data=data)
    count, size = read_header(data)
    if len(data) < size:
        raise BurnishError(f"The message is truncated: it has {len(data)} of its {size} bytes.")
    return restored(data[None], count)[0]


def read_header(data: Tensor) -> tuple[int, int]:
    """How many values and how many bytes the message that `data` begins with has."""
    if len(data) < HEADER:
        raise BurnishError(f"The message is truncated: it has {len(data)} bytes, and its header alone takes {HEADER}.")
    header = bytes(data[:HEADER].tolist())
    magic, version, count, size = (
        int.from_bytes(header[a:b], "little") for a, b in ((0, 4), (4, 8), (8, 16), (16, 24))
    )
    if magic != MAGIC:
        raise BurnishError(f"This is no message of compressed bf16: it begins with {header[:4]!r}.")
    if version != VERSION:
        raise BurnishError(f"The message has format version {version}, and this release reads version {VERSION}.")
    if not Layout(count).spill <= size <= Layout(count).capacity:
        raise BurnishError(f"The message is damaged: {count} values cannot take {size} bytes.")
    return count, size


def restored(data: Tensor, count: int) -> Tensor:
    x, intact = bf16_unpack(data, count)
    if not intact.all():
        raise BurnishError("The message is damaged: its header, directory and codes do not agree.")
    return x


def _check_pack(x: Tensor) -> None:
    require_dtype([torch.bfloat16], x=x)
    require_dimensions("[messages, count]", x=x)


def _check_unpack(data: Tensor, count: int) -> None:
    require_dtype([torch.uint8], data=data)
    require_dimensions("[messages, bytes]", data=data)
    if count < 0:
        raise BurnishError(f"count is {count}, and must not be negative.")
    if data.shape[1] < (least := Layout(count).spill):
        raise BurnishError(f"data has rows of {data.shape[1]} bytes, and {count} values take at least {least}.")


def _unpack_cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """Without the spill, whose size is unknown."""
    data, count = args
    return memory_bound([data[:, : Layout(count).spill]], outputs, backward)


_PACKERS, _UNPACKERS = (
    {warps: Kernel(f"planes-w{warps}", partial(function, warps)) for warps in (2, 4, 8)}
    for function in (launch.pack, launch.unpack)
)
_PACK = register(
    Op(
        reference.bf16_pack,
        check=_check_pack,
        outputs=launch.packed,
        kernels=list(_PACKERS.values()),
        choose=lambda *_: _PACKERS[4],
        cases=PACK_CASES,
        cost=lambda args, outputs, backward: Cost(args[0].nbytes + outputs[0].nbytes, 0, torch.bfloat16),
        dtypes=[torch.bfloat16],
        differentiable_outputs=0,
        cards=["H100", "H200"],
    )
)
_UNPACK = register(
    Op(
        reference.bf16_unpack,
        check=_check_unpack,
        outputs=launch.unpacked,
        kernels=list(_UNPACKERS.values()),
        choose=lambda *_: _UNPACKERS[4],
        cases=UNPACK_CASES,
        cost=_unpack_cost,
        dtypes=[],
        differentiable_outputs=0,
        canonical=lambda args, outputs: [outputs[0].view(torch.int16), outputs[1]],  # no rounding is allowed
        cards=["H100", "H200"],
    )
)

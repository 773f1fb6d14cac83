"""Allocates for the kernels, launches them, and sums the parts of gradients in a fixed order."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.ops.declaration import Kernel
from burnish.ops.selective_scan.backward import selective_backward, selective_boundaries
from burnish.ops.selective_scan.chunks import MOST_TILE_ELEMENTS, SIZES, for_training
from burnish.ops.selective_scan.forward import selective_forward

_WALK_THREAD_ELEMENTS = 32  # of a tile: the walks hold three tiles in registers, and fewer warps exchange less
_BACKWARD_THREAD_ELEMENTS = 16  # it holds eight
_RUN_CHANNELS_A_STATE = 4  # the float32 parts of dB and dC then take as many bytes together as u does in a half type


def outputs(u: Tensor, delta: Tensor, A: Tensor, *_: Any) -> list[Tensor]:
    wide = torch.promote_types(u.dtype, torch.float32)
    return [u.new_empty(u.shape), u.new_empty((*u.shape[:2], A.shape[1]), dtype=wide)]


def _saved(chunk: int, u: Tensor, delta: Tensor, A: Tensor, *_: Any) -> list[Tensor]:
    batch, dim, length = u.shape
    return [u.new_empty((batch, dim, (length + chunk - 1) // chunk, A.shape[1]), dtype=torch.float32)]


def _declines(chunk: int, u: Tensor, delta: Tensor, A: Tensor, *_: Any) -> str | None:
    most = MOST_TILE_ELEMENTS // chunk
    return f"A has {A.shape[1]} states, and at most {most} fit in registers" if A.shape[1] > most else None


def _forward(
    chunk: int, saves: bool, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None, z: Tensor | None, bias: Tensor | None, softplus: bool,
) -> list[Tensor]:  # fmt: skip
    batch, dim, length = u.shape
    out, last = outputs(u, delta, A)
    saved = _saved(chunk, u, delta, A) if saves else []
    selective_forward[(batch * dim,)](
        _sequence(u), _sequence(delta), A.contiguous(), _projection(B, dim), _projection(C, dim), _dense(D),
        _sequence(z), _dense(bias), out, last, saved[0] if saves else None, dim, length, A.shape[1],
        B_VARIES=B.dim() > 2, C_VARIES=C.dim() > 2, SOFTPLUS=softplus, **_tile(A, chunk, _WALK_THREAD_ELEMENTS),
    )  # fmt: skip
    return [out, last, *saved]


def _backward(
    chunk: int, grads: Sequence[Tensor], kept: Sequence[Tensor], u: Tensor, delta: Tensor, A: Tensor, B: Tensor,
    C: Tensor, D: Tensor | None, z: Tensor | None, bias: Tensor | None, softplus: bool,
) -> list[Tensor | None]:  # fmt: skip
    entering = kept[0].contiguous()
    (batch, dim, chunks, states), length = entering.shape, u.shape[2]
    dout, steps, gate = map(_sequence, (grads[0], delta, z))
    A, D, bias, read = A.contiguous(), _dense(D), _dense(bias), _projection(C, dim)
    flags = {"C_VARIES": C.dim() > 2, "SOFTPLUS": softplus}
    leaving = torch.empty_like(entering)
    selective_boundaries[(batch * dim,)](
        dout, steps, A, read, gate, bias, leaving, dim, length, states,
        **flags, **_tile(A, chunk, _WALK_THREAD_ELEMENTS),
    )  # fmt: skip

    span = math.gcd(dim, *(dim // _groups(each) for each in (B, C) if each.dim() > 2))
    run_size = _RUN_CHANNELS_A_STATE * states
    runs = dim // span * cdiv(span, run_size)
    du, ddelta, dz = (None if each is None else each.new_empty(each.shape) for each in (u, delta, z))
    dA = torch.empty_like(entering)
    dB, dC = (entering.new_empty((batch, runs, states, length) if each.dim() > 2 else dA.shape) for each in (B, C))
    dD, dbias = (None if each is None else entering.new_empty(batch, dim, chunks) for each in (D, bias))
    selective_backward[(batch * runs * chunks,)](
        dout, _sequence(u), steps, A, _projection(B, dim), read, D, gate, bias, entering, leaving,
        du, ddelta, dA, dB, dC, dD, dz, dbias, dim, length, states, span, run_size,
        B_VARIES=B.dim() > 2, **flags, **_tile(A, chunk, _BACKWARD_THREAD_ELEMENTS),
    )  # fmt: skip
    return [du, ddelta, _total(dA, A), _total(dB, B), _total(dC, C), _total(dD, D), dz, _total(dbias, bias)]


def _total(parts: Tensor | None, argument: Tensor | None) -> Tensor | None:
    """An argument's gradient: over batch and chunks for a parameter, and over a group's runs for a varying B or C."""
    if parts is None or argument is None:
        return None
    total = parts.unflatten(1, (_groups(argument), -1)).sum(2) if argument.dim() > 2 else parts.sum((0, 2))
    return total.view(argument.shape).to(argument.dtype)


def _tile(A: Tensor, chunk: int, thread_elements: int) -> dict[str, int]:
    states = next_power_of_2(A.shape[1])
    return {"STATES": states, "CHUNK": chunk, "num_warps": cdiv(states * chunk, 32 * thread_elements)}


def _groups(projection: Tensor) -> int:
    return projection.shape[1] if projection.dim() == 4 else 1


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _adjacent_steps(tensor: Tensor) -> Tensor:
    """A program reads one channel. With its steps apart, it would fetch a 32-byte sector for every element."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _sequence(tensor: Tensor | None) -> tuple[Tensor, int, int] | None:
    if tensor is None:
        return None
    tensor = _adjacent_steps(tensor)
    return tensor, tensor.stride(0), tensor.stride(1)


def _projection(tensor: Tensor, dim: int) -> tuple[Tensor, int, int, int, int]:
    if tensor.dim() == 2:
        return tensor, 0, tensor.stride(0), tensor.stride(1), 1
    tensor = _adjacent_steps(tensor if tensor.dim() == 4 else tensor[:, None]).float()
    return tensor, tensor.stride(0), tensor.stride(1), tensor.stride(2), dim // tensor.shape[1]


def _kernel(chunk: int) -> Kernel:
    short = for_training(chunk)

    def forward(saves: bool, *args: Any) -> list[Tensor]:
        return _forward(short if saves else chunk, saves, *args)

    steps = forward, partial(_backward, short), partial(_saved, short), partial(_declines, chunk)
    return Kernel(f"chunk-{chunk}", *steps)


KERNELS = {chunk: _kernel(chunk) for chunk in SIZES}
"""By chunk size."""

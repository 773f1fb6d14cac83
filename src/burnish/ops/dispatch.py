"""Decides what a call runs: a kernel, or the reference and why."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.core.device import Card
from burnish.core.errors import BurnishError
from burnish.core.tensors import dtype_name
from burnish.ops.declaration import Kernel, Op

AUTO, REFERENCE = "auto", "reference"
"""What a call may ask for besides a kernel's name."""

_card = functools.cache(Card.of)
_warned: set[tuple[str, str]] = set()


def select(op: Op, asked: str, args: Sequence[Any], warn: bool = False) -> Kernel | None:
    """None stands for the reference. A kernel that is asked for by name runs on any device, or the call fails."""
    tensors = [each for each in args if isinstance(each, Tensor)]
    if asked == REFERENCE or any(each.numel() == 0 for each in tensors):
        return None
    if asked != AUTO:
        return _named(op, asked, args)
    device = tensors[0].device
    if device.type in ("cpu", "meta"):
        return None
    kernel = op.choose(*args)
    if (reason := device_objection(device) or objection(op, kernel, args)) is None:
        return kernel
    if warn and (op.name, reason) not in _warned:
        _warned.add((op.name, reason))
        warnings.warn(f"burnish.ops.{op.name} runs its PyTorch reference, which is slow: {reason}.", stacklevel=2)
    return None


def objection(op: Op, kernel: Kernel, args: Sequence[Any]) -> str | None:
    """Why `kernel` cannot take these arguments."""
    for name, each in op.typed_tensors(args).items():
        if each.dtype not in op.dtypes:
            return f"{name} is {dtype_name(each.dtype)}, and the kernels take {', '.join(map(dtype_name, op.dtypes))}"
    return kernel.declines(*args)


def first_willing(kernels: Sequence[Kernel]) -> Callable[..., Kernel]:
    """An op's `choose`, for kernels in order of preference. The last is the most general, so its reason is given."""
    return lambda *args: next((each for each in kernels if not each.declines(*args)), kernels[-1])


def _named(op: Op, name: str, args: Sequence[Any]) -> Kernel:
    kernels = {kernel.name: kernel for kernel in op.kernels}
    if name not in kernels:
        raise BurnishError(f"{op.name} has no kernel {name!r}. It has {', '.join(kernels)}.")
    if reason := objection(op, kernels[name], args):
        raise BurnishError(f"{op.name} cannot run {name}: {reason}.")
    return kernels[name]


def device_objection(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"the kernels are for NVIDIA GPUs, and {device} is not one"
    card = _card(device)
    return None if card.has_tensor_cores else f"the kernels need sm_80 or newer, and {card.name} is sm_{card.arch}"

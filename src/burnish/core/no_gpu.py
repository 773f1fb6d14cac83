"""Lets code that names the GPU run on the CPU."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_Generator = torch.Generator


def _on_cpu(item: Any) -> Any:
    is_gpu = isinstance(item, str | torch.device) and str(item).partition(":")[0] == "cuda"
    return torch.device("cpu") if is_gpu else item


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        return func(*map(_on_cpu, args), **{name: _on_cpu(item) for name, item in (kwargs or {}).items()})


class _GeneratorMaker(type):
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return _Generator(_on_cpu(device))

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, _Generator)


@contextmanager
def _standing_in(owner: object, name: str, stand_in: object) -> Iterator[None]:
    """If the code inside replaces the attribute in turn, that stays, for the judge to see."""
    original = getattr(owner, name)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if getattr(owner, name) is stand_in:
            setattr(owner, name, original)


@contextmanager
def cuda_means_cpu() -> Iterator[None]:
    """Inside, `device="cuda"`, `.cuda()` and a CUDA generator give their CPU forms."""
    with (
        _Redirect(),
        mock.patch.object(torch, "Generator", _GeneratorMaker("Generator", (), {})),
        _standing_in(torch.cuda, "synchronize", lambda device=None: None),
    ):
        yield


@contextmanager
def posing_as_gpu() -> Iterator[None]:
    """Inside, the usual guards around a launch hold too. PyTorch's own code is still told the truth."""

    def is_cuda(_: torch.Tensor) -> bool:
        return not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")

    class Selected(nullcontext[None]):
        def __init__(self, device: Any) -> None:
            super().__init__()

    def properties(device: Any = None) -> SimpleNamespace:
        return SimpleNamespace(name="interpreter", major=9, minor=0, multi_processor_count=4)

    with (
        cuda_means_cpu(),
        mock.patch.object(torch.Tensor, "is_cuda", property(is_cuda)),
        mock.patch.multiple(torch.cuda, device=Selected, get_device_properties=properties),
    ):
        yield

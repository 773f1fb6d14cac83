"""PyTorch's global settings that change what a product computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from burnish.core.precision import Tf32


def tf32_allowed() -> bool:
    """Whether float32 products on a GPU may use TF32, by whichever of PyTorch's interfaces that was set."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    if allowed == tf32_allowed():
        yield
        return
    # PyTorch refuses to multiply once its two interfaces disagree, and only the older one sets both.
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = not allowed


def tf32_permissions(device: torch.device) -> Tf32:
    cudnn: Any = torch.backends.cudnn
    has_cudnn = cudnn.enabled and cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "tf32"
    permissions = (Tf32.PRODUCTS if tf32_allowed() else Tf32.NONE) | (Tf32.CUDNN if has_cudnn else Tf32.NONE)
    return permissions if device.type == "cuda" else Tf32.NONE


@contextmanager
def permitting(tf32: Tf32) -> Iterator[None]:
    """For a worker, whose settings are PyTorch's defaults."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = Tf32.CUDNN in tf32
    try:
        with allowing_tf32(Tf32.PRODUCTS in tf32):
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def current_settings() -> dict[str, Any]:
    """Those that another process needs in order to compute, and be timed, as this one."""
    backends: Any = torch.backends
    return {
        "tf32": tf32_allowed(),
        "convolution": backends.cudnn.conv.fp32_precision,
        "benchmark": backends.cudnn.benchmark,
        "dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
    }


def apply_settings(settings: dict[str, Any]) -> None:
    torch.backends.cuda.matmul.allow_tf32 = settings["tf32"]
    torch.backends.cudnn.allow_tf32 = settings["convolution"] == "tf32"
    torch.backends.cudnn.benchmark = settings["benchmark"]
    torch.set_default_dtype(settings["dtype"])
    torch.set_num_threads(settings["threads"])

"""PyTorch's global settings that change what a product computes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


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

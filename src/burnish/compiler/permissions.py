"""What the user permits beyond the model as written. Baselines and Burnish get the same."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from burnish.compiler.dropin import Forward
from burnish.compiler.fp8 import Fp8Linears
from burnish.core.errors import BurnishError
from burnish.core.torch_api import tree_map
from burnish.judge.settings import allowing_tf32

STRICT = "strict"
PRECISIONS = (STRICT, "tf32", "bf16", "fp8")


@dataclass(frozen=True)
class Permissions:
    precision: str = STRICT
    freeze: bool = False
    """Whether weights may be folded and repacked once."""
    device_type: str = "cpu"
    widens_outputs: bool = False
    """Whether bf16 outputs go back to float32, as the model itself gives them."""

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise BurnishError(f"The precision is one of {', '.join(PRECISIONS)}, not {self.precision!r}.")

    @property
    def is_lossy(self) -> bool:
        return self.precision != STRICT

    def settings(self) -> AbstractContextManager[None]:
        """The part that a captured graph does not spell out."""
        return allowing_tf32(True) if self.precision == "tf32" else nullcontext()

    def applied_to(self, forward: Forward) -> Forward:
        if not self.is_lossy:
            return forward

        def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._arithmetic():
                outputs = forward(model, *args, **kwargs)
            return tree_map(_widened, outputs) if self.widens_outputs else outputs

        return call

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        if self.precision == "bf16":
            context: AbstractContextManager[Any] = torch.autocast(self.device_type, torch.bfloat16)
        else:
            context = Fp8Linears() if self.precision == "fp8" else self.settings()
        with context:
            yield


NONE = Permissions()


def is_bf16(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dtype is torch.bfloat16


def _widened(leaf: Any) -> Any:
    return leaf.float() if is_bf16(leaf) else leaf

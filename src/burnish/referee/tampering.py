"""Notices when a candidate changes, in its own process, what all code there relies on.

The verdict does not rest on this, since values are compared and clocks cross-checked elsewhere. But such a candidate
would do the same to the program that uses it.
"""

import functools
import inspect
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import torch

_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(Path(torch.__file__).parents[1]), "<fro")


def _precision_settings() -> dict[str, bool]:
    """Each is true where PyTorch may compute with less than it otherwise would."""
    backends: Any = torch.backends
    return {
        "TF32 for products": backends.cuda.matmul.fp32_precision == "tf32",
        "TF32 for convolutions": backends.cudnn.conv.fp32_precision == "tf32",
        "low precision for products on the CPU": backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16"),
        "float16 accumulation": backends.cuda.matmul.allow_fp16_accumulation,
        "autocast": torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
        "a default dtype of 16 bits": torch.get_default_dtype().itemsize < 4,
    }


class Watch:
    """Make it before the candidate is loaded."""

    def __init__(self) -> None:
        functional = [torch, torch.nn.functional, torch.linalg, torch.special, torch.testing, torch.Tensor]
        layers = [each for each in vars(torch.nn).values() if inspect.isclass(each)]
        harness = [module for name, module in sys.modules.items() if name.startswith("burnish.")]
        harness += [each for module in harness for each in vars(module).values() if _is_ours(each)]
        # Dynamo wraps some of PyTorch's functions. Nothing has a reason to touch a clock or the harness.
        self._spaces: list[tuple[Any, dict[str, Any], bool]]
        self._spaces = [(each, _attributes(each), True) for each in (*functional, *layers, torch.cuda)]
        self._spaces += [(each, _attributes(each), False) for each in (time, torch.cuda.Event, *harness)]
        self._settings = _precision_settings()

    def finding(self) -> str | None:
        for space, before, libraries_may in self._spaces:
            for name, item in list(vars(space).items()):
                original = before.get(name)
                if item is not original and callable(original) and not (libraries_may and self._is_wrapper(item)):
                    return f"it replaced {space.__name__}.{name}"
        switched = (name for name, on in _precision_settings().items() if on and not self._settings[name])
        return next((f"it turned on {name} for the whole process" for name in switched), None)

    def _is_wrapper(self, item: Any) -> bool:
        """Whether a library made it for the purpose. Neither the candidate's own code nor another op counts."""
        if any(item is each for _, before, _ in self._spaces for each in before.values()):
            return False
        while isinstance(item, functools.partial | classmethod | staticmethod):
            item = item.func if isinstance(item, functools.partial) else item.__func__
        return inspect.isfunction(item) and item.__code__.co_filename.startswith(_INSTALLED)


def _attributes(space: Any) -> dict[str, Any]:
    """A class's include the inherited ones, which a new attribute would hide."""
    owners = reversed(space.__mro__) if inspect.isclass(space) else [space]
    return {name: item for owner in owners for name, item in vars(owner).items()}


def _is_ours(item: object) -> bool:
    return inspect.isclass(item) and item.__module__.startswith("burnish.")

"""KernelBench's format: a Python file with `class Model`, `get_inputs()` and, if needed, `get_init_inputs()`."""

import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from burnish.core import source
from burnish.core.errors import BurnishError, blame
from burnish.core.torch_api import tree_map

SEED = 42  # KernelBench's own


def load(path: Path, device: torch.device) -> tuple[torch.nn.Module, list[Any]]:
    """The model and its inputs on `device`. As in KernelBench, the model stays in the mode that it was built in."""
    module = _run(path)
    for name, what in (
        ("Model", "a subclass of torch.nn.Module"),
        ("get_inputs", "a function that returns a list of inputs"),
    ):
        if not callable(getattr(module, name, None)):
            raise BurnishError(f"{path} does not define `{name}`. Add it: {what}.")
    try:
        with device:  # inputs can be many GB, and drawing them on the CPU takes far longer than using them
            model, inputs = _build(module, path)
    except BurnishError:
        if device.type == "cpu":
            raise
        model, inputs = _build(module, path)  # the file may assume that new tensors are on the CPU
    with _blaming(path, f"moving the model to {device}"):
        return model.to(device), tree_map(
            lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf, inputs
        )


def _run(path: Path) -> types.ModuleType:
    if path.is_dir():
        raise BurnishError(f"{path} is a folder. Name one problem file, or run `burnish bench` on the folder.")
    try:
        code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except FileNotFoundError:
        raise BurnishError(
            f"{path} does not exist. Name a Python file that defines `Model` and `get_inputs`."
        ) from None
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except (SyntaxError, ValueError) as error:
        if getattr(error, "lineno", None):
            raise BurnishError(f"{path}:{error.lineno}: syntax error: {error.msg}. Correct that line.") from None  # type: ignore[union-attr]
        raise BurnishError(f"{path} is not Python source ({error}). Name a Python file saved as UTF-8.") from None
    module = types.ModuleType(f"burnish_problem_{source.digest(path.resolve())}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # for the file's neighbours
    with _blaming(path, "importing it"):
        exec(code, vars(module))
    return module


def _build(module: types.ModuleType, path: Path) -> tuple[torch.nn.Module, list[Any]]:
    torch.manual_seed(SEED)
    with _blaming(path, "get_init_inputs()"):
        arguments = _as_list(module.get_init_inputs()) if hasattr(module, "get_init_inputs") else []
    torch.manual_seed(SEED)
    with _blaming(path, "Model(*get_init_inputs())"):
        model = module.Model(*arguments)
    if not isinstance(model, torch.nn.Module):
        raise BurnishError(f"{path}: `Model` must be a subclass of torch.nn.Module.")
    with _blaming(path, "get_inputs()"):
        inputs = module.get_inputs()
    if inputs is None:
        raise BurnishError(f"{path}: get_inputs() returned None. Return a list of the arguments of `forward`.")
    return model, _as_list(inputs)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


@contextmanager
def _blaming(path: Path, step: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise BurnishError(f"{path}: {step} failed: {blame(error)}. Make the file run in plain PyTorch.") from None

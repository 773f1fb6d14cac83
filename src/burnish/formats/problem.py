"""What the formats share in running a problem's code: seeds, devices, and whose fault an error is."""

import ast
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch

from burnish.core.errors import BurnishError, blame
from burnish.core.no_gpu import cuda_means_cpu
from burnish.core.task import MissingToolError, Model
from burnish.core.torch_api import tree_map
from burnish.formats import modules

SEED = 42  # KernelBench's own


def seed_all(seed: int) -> None:
    torch.manual_seed(seed % 2**64)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def on(device: torch.device) -> AbstractContextManager[None]:
    """Inside, code that names the GPU runs on `device`."""
    return cuda_means_cpu() if device.type == "cpu" else nullcontext()


def runnable(function: Model, device: torch.device, source: str | bytes, apart_from: str) -> Model:
    """`function`, redirected if its source names the GPU outside the function `apart_from`. Redirecting costs time."""
    parts = [part for part in ast.parse(source).body if getattr(part, "name", None) != apart_from]
    words = (getattr(node, "attr", getattr(node, "value", "")) for part in parts for node in ast.walk(part))
    if device.type != "cpu" or not any(isinstance(word, str) and word.partition(":")[0] == "cuda" for word in words):
        return function

    def redirected(*arguments: Any) -> Any:
        with cuda_means_cpu():
            return function(*arguments)

    return redirected


def moved(tree: Any, device: torch.device) -> Any:
    return tree_map(lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor | torch.nn.Module) else leaf, tree)


def drawn(draw: Callable[[], Any], device: torch.device, seed: int) -> Any:
    """Made on `device` if it can be: inputs can be many GB, and drawing them on the CPU takes longer than their use."""
    if device.type != "cpu":
        try:
            seed_all(seed)
            with device:
                return moved(draw(), device)
        except Exception:  # the code may assume that new tensors are on the CPU
            pass
    seed_all(seed)
    with on(device):
        return moved(draw(), device)


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise BurnishError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def check_syntax(source: str | bytes, name: str) -> None:
    try:
        compile(source, name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        if isinstance(error, SyntaxError) and error.lineno:
            raise BurnishError(f"{name}:{error.lineno}: syntax error: {error.msg}. Correct that line.") from None
        raise BurnishError(f"{name} is not Python source ({error}). Name a Python file saved as UTF-8.") from None


def imported(
    path: Path, device: torch.device, needs: Mapping[str, str], provided: Mapping[str, Path] | None = None
) -> ModuleType:
    """A problem's module. `needs` says what each name that it must define is."""
    check_syntax(read(path), str(path))
    seed_all(SEED)  # so that constants drawn on import are the same in every process
    with blaming(path, "importing it"), on(device):
        module = modules.run(path, provided=provided)
    for name, what in needs.items():
        if not callable(getattr(module, name, None)):
            raise BurnishError(f"{path} does not define `{name}`. Add it: {what}.")
    return module


def solution(
    path: Path,
    device: torch.device,
    root: Path | None = None,
    provided: Mapping[str, Path] | None = None,
    after: ModuleType | None = None,
    dependencies: Sequence[str] = (),
) -> ModuleType:
    """A candidate's module. It is not at fault if a kernel library, or one that it declares, is not installed."""
    seed_all(SEED)
    try:
        with on(device):
            return modules.run(path, root, provided, after)
    except ModuleNotFoundError as error:
        declared = [re.split(r"[^\w-]", name)[0].replace("-", "_") for name in dependencies]
        if error.name not in (*modules.KERNEL_LIBRARIES, "cuda.tile", *declared):
            raise
        raise MissingToolError(f"The solution imports `{error.name}`, which is not installed. Install it.") from None


def entry(module: object, path: Path, *names: str) -> Model:
    """The first of `names` that a candidate's module defines."""
    for name in names:
        if callable(found := getattr(module, name, None)):
            return cast(Model, found)
    raise AttributeError(f"{path.name} does not define {' or '.join(f'`{name}`' for name in names)}")


@contextmanager
def blaming(path: Path, step: str) -> Iterator[None]:
    try:
        yield
    except BurnishError:
        raise
    except (Exception, SystemExit) as error:
        raise BurnishError(f"{path}: {step} failed: {blame(error)}. Make the file run in plain PyTorch.") from None

"""KernelBench's format: a Python file with `class Model`, `get_inputs()` and, if needed, `get_init_inputs()`."""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from burnish.core.errors import BurnishError
from burnish.core.task import Model
from burnish.formats import problem
from burnish.formats.base import FileTask
from burnish.formats.problem import SEED, blaming

_NEEDS = {"Model": "a subclass of torch.nn.Module", "get_inputs": "a function that returns a list of inputs"}


@dataclass(frozen=True, kw_only=True)
class KernelBenchTask(FileTask):
    """As in KernelBench, weights match by their order of creation, and no model is switched to `eval()`."""

    def reference(self, device: torch.device) -> Model:
        arguments = self._arguments(device)
        with problem.on(device):
            model = self._build(device, arguments)
        with blaming(self.path, f"moving the model to {device}"):
            return model.to(device)

    def inputs(self, device: torch.device, seed: int) -> list[Any]:
        module = self._module(device)
        with blaming(self.path, "get_inputs()"):
            inputs = problem.drawn(module.get_inputs, device, seed)
        if inputs is None:
            raise BurnishError(f"{self.path}: get_inputs() returned None. Return a list of the arguments of `forward`.")
        return _as_list(inputs)

    def candidate(self, path: Path, device: torch.device) -> Model:
        arguments = self._arguments(device)
        build = self._solution_class(path, device)
        problem.seed_all(SEED)
        with problem.on(device), torch.no_grad():
            model: Model = build(*arguments)
        return model.to(device) if isinstance(model, torch.nn.Module) else model

    def load(self, device: torch.device) -> tuple[Model, list[Any]]:
        """The model and its inputs, sooner than by `reference`: the weights too are drawn on the device."""
        arguments = self._arguments(device)
        with blaming(self.path, f"moving the model to {device}"):
            model = problem.drawn(lambda: self._build(device, arguments), device, SEED)
        return model, self.inputs(device, SEED + 1)  # not the stream that the weights came from

    def _module(self, device: torch.device) -> ModuleType:
        return problem.imported(self.path, device, _NEEDS)

    def _solution_class(self, path: Path, device: torch.device) -> Model:
        module = self._module(device)
        if path.resolve() == self.path.resolve():
            return problem.entry(module, path, "ModelNew", "Model")
        # KernelBench runs a solution among the problem's names, and some count on its imports and sizes.
        names = vars(problem.solution(path, device, after=module))
        own = {name: item for name, item in names.items() if item is not vars(module).get(name)}
        return problem.entry(SimpleNamespace(**own), path, "ModelNew", "Model")

    def _arguments(self, device: torch.device) -> list[Any]:
        module = self._module(device)
        problem.seed_all(SEED)
        with blaming(self.path, "get_init_inputs()"), problem.on(device):
            return _as_list(problem.moved(getattr(module, "get_init_inputs", list)(), device))

    def _build(self, device: torch.device, arguments: list[Any]) -> torch.nn.Module:
        build = self._module(device).Model
        problem.seed_all(SEED)
        with blaming(self.path, "Model(*get_init_inputs())"), torch.no_grad():
            model = build(*arguments)
        if not isinstance(model, torch.nn.Module):
            raise BurnishError(f"{self.path}: `Model` must be a subclass of torch.nn.Module.")
        return model


def tasks(path: Path) -> list[KernelBenchTask]:
    problem.check_syntax(problem.read(path), str(path))
    return [KernelBenchTask(path=path.absolute(), group=path.resolve().parent.name)]


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]

"""FlashInfer-Bench's format and SOL-ExecBench's dialect of it: a definition in JSON, and workloads that size it."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from burnish.core.errors import BurnishError
from burnish.core.task import Model
from burnish.formats import draws, modules, problem, solutions, workloads
from burnish.formats.base import FileTask, case_name, told_apart
from burnish.formats.definition import Definition, Slot
from burnish.formats.documents import Record
from burnish.formats.workloads import Stored

SOL_FILE = "definition.json"

Source = Stored | bool | int | float | str
"""Where an input comes from: a file, a scalar's value, or the word `random` or `custom`."""


@dataclass(frozen=True, kw_only=True)
class DefinitionTask(FileTask):
    """Both sides return a tensor, or a tuple in the order of `results` if there are several."""

    name: str
    op_type: str
    source: str
    """Of the reference."""
    custom_inputs: str
    """The function in that source that makes the `custom` inputs."""
    axes: tuple[tuple[str, int], ...]
    arguments: tuple[tuple[Slot, Source], ...]
    results: tuple[Slot, ...]

    def reference(self, device: torch.device) -> Model:
        run = problem.runnable(self._function("run", device), device, self.source, apart_from=self.custom_inputs)
        return self._returning(run, device)

    def inputs(self, device: torch.device, seed: int) -> list[Any]:
        custom = self._custom(device, seed) if any(source == "custom" for _, source in self.arguments) else {}
        problem.seed_all(seed + bool(custom))  # not the stream that the custom inputs came from

        def value(slot: Slot, source: Source) -> Any:
            if isinstance(source, Stored):
                return source.load(slot).item() if slot.shape is None else source.load(slot).to(device)
            if source == "random":
                return draws.draw(slot, device, self.op_type, by_name=self.path.name == SOL_FILE)
            return custom[slot.name] if source == "custom" else source

        with problem.blaming(self.path, f"drawing the inputs of {self.case or 'its workload'}"):
            return [value(slot, source) for slot, source in self.arguments]

    def candidate(self, path: Path, device: torch.device) -> Model:
        if path.suffix == ".json":
            run, takes_outputs = solutions.load(path, device)
        else:
            run = problem.entry(problem.solution(path, device), path, "run")
            takes_outputs = _required_arguments(run) == len(self.arguments) + len(self.results)
        return self._filling(run, device) if takes_outputs else self._returning(run, device)

    def _module(self, device: torch.device) -> ModuleType:
        file = solutions.unpack({"reference.py": self.source}) / "reference.py"
        problem.seed_all(problem.SEED)
        with problem.blaming(self.path, "importing its reference"), problem.on(device):
            return modules.run(file)

    def _function(self, name: str, device: torch.device) -> Model:
        function: Model | None = getattr(self._module(device), name, None)
        if not callable(function):
            raise BurnishError(f"{self.path}: `reference` does not define `{name}`. Add that function.")
        return function

    def _custom(self, device: torch.device, seed: int) -> Mapping[str, Any]:
        make = self._function(self.custom_inputs, device)
        scalars = {slot.name: source for slot, source in self.arguments if isinstance(source, int | float)}
        problem.seed_all(seed)
        with problem.blaming(self.path, f"{self.custom_inputs}()"), problem.on(device):
            made: dict[str, Any] = problem.moved(dict(make(dict(self.axes) | scalars, device)), device)
        if missing := [slot.name for slot, source in self.arguments if source == "custom" and slot.name not in made]:
            raise BurnishError(f"{self.path}: {self.custom_inputs}() gave no `{missing[0]}`. Return each custom input.")
        return made

    def _returning(self, run: Model, device: torch.device) -> Model:
        names, dtypes = [slot.name for slot in self.results], [slot.dtype for slot in self.results]

        def call(*inputs: Any) -> Any:
            given = run(*inputs)
            if isinstance(given, dict):
                given = [given[name] for name in names]
            elif not isinstance(given, tuple | list):
                given = [] if given is None else [given]
            if len(given) != len(names):
                raise ValueError(f"returned {len(given)} outputs, but the definition has {len(names)}: {names}")
            outputs = tuple(
                torch.tensor(item, dtype=dtype, device=device) if isinstance(item, int | float) else item
                for item, dtype in zip(given, dtypes, strict=True)
            )
            return outputs[0] if len(outputs) == 1 else outputs

        return call

    def _filling(self, run: Model, device: torch.device) -> Model:
        layouts = [(slot.shape or (), slot.dtype) for slot in self.results]

        def call(*inputs: Any) -> Any:
            outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]
            run(*inputs, *outputs)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return call


def tasks(path: Path) -> list[DefinitionTask]:
    """One for each workload of the definition at `path`."""
    definition = Definition(path)
    return told_apart([_task(path, definition, workload) for workload in workloads.find(path, definition)])


def _task(path: Path, definition: Definition, workload: Record) -> DefinitionTask:
    axes = definition.axes(workload.child("axes", required=False))
    slots = definition.slots("inputs", axes)
    given = workload.child("inputs", required=False).children()
    if unknown := given.keys() - {slot.name for slot in slots}:
        workload.refuse(f"the definition has no input `{min(unknown)}`. Correct its name")
    sources = {name: _source(entry, path, definition) for name, entry in given.items()}
    folder = path.resolve().parents[path.name == SOL_FILE and len(path.resolve().parents) > 1]
    return DefinitionTask(
        path=path.absolute(),
        group=definition.op_type or folder.name,
        size=sum(math.prod(slot.shape or ()) for slot in slots),
        case=case_name({name: axes[name] for name in definition.variables}) or str(workload.fields.get("uuid", "")),
        name=definition.name,
        op_type=definition.op_type,
        source=definition.reference,
        custom_inputs=definition.custom_inputs,
        axes=tuple(axes.items()),
        arguments=tuple((slot, sources.get(slot.name, "random")) for slot in slots),
        results=definition.slots("outputs", axes),
    )


def _source(entry: Record, path: Path, definition: Definition) -> Source:
    kind = entry.get("type", str)
    if kind == "safetensors":
        return workloads.stored(entry, path)
    if kind == "scalar":
        if not isinstance(value := entry.fields.get("value"), int | float):
            entry.refuse("a scalar has no number as its `value`. Add one")
        return value
    if kind not in ("random", "custom"):
        entry.refuse(f"the type {kind!r} is unknown. Use random, scalar, safetensors or custom")
    if kind == "custom" and not definition.custom_inputs:
        entry.refuse("a custom input needs a `custom_inputs_entrypoint`. Add one to the definition")
    return kind


def _required_arguments(function: Model) -> int | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a compiled function has no signature
        return None
    return sum(item.default is item.empty and item.kind <= item.POSITIONAL_OR_KEYWORD for item in parameters)

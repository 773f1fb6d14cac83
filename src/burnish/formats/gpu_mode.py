"""GPU MODE's format: a folder whose `task.yml` lists the files, the tests and the benchmarks."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from burnish.core.task import Model
from burnish.core.torch_api import tree_leaves
from burnish.formats import documents, problem
from burnish.formats.base import FileTask, case_name, told_apart
from burnish.formats.documents import Record

FILE = "task.yml"

_NEEDS = {
    "generate_input": "a function that makes the data from an entry of `tests` or `benchmarks`",
    "ref_kernel": "a function of that data",
}


@dataclass(frozen=True, kw_only=True)
class GpuModeTask(FileTask):
    writes_count: bool = False  # the data often holds a buffer that a submission may use for its output, or not
    files: tuple[tuple[str, Path], ...]
    """What `import task`, `import utils` and so on find."""
    spec: tuple[tuple[str, Any], ...]
    """The arguments of `generate_input`."""

    def reference(self, device: torch.device) -> Model:
        source = problem.read(dict(self.files)["reference"])
        return problem.runnable(self._module(device).ref_kernel, device, source, apart_from="generate_input")

    def inputs(self, device: torch.device, seed: int) -> list[Any]:
        generate, spec = self._module(device).generate_input, dict(self.spec)
        if isinstance(spec.get("seed"), int):
            spec["seed"] = (spec["seed"] + 1_000_003 * seed) % 2**31
        problem.seed_all(seed)
        selected = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with problem.blaming(self.path, f"generate_input({case_name(spec)})"):
            with problem.on(device), selected, _FilledEmpty():
                data = generate(**spec)
            placed = any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves(data))
            return [data if placed else problem.moved(data, device)]  # beside GPU tensors, a CPU tensor is meant

    def candidate(self, path: Path, device: torch.device) -> Model:
        self._module(device)  # so that a fault in the problem's files is not put down to the submission
        module = problem.solution(path, device, provided=dict(self.files))
        return problem.entry(module, path, "custom_kernel")

    def _module(self, device: torch.device) -> ModuleType:
        files = dict(self.files)
        return problem.imported(files["reference"], device, _NEEDS, files)


class _FilledEmpty(TorchFunctionMode):
    """Makes output buffers the same for the same seed, but not zero, which a kernel must not count on."""

    _MAKERS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)
    _BYTE = 0x3C  # a small, finite number in every floating-point type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._MAKERS and not result.is_meta:
            result.untyped_storage().fill_(1 if result.dtype == torch.bool else self._BYTE)
        return result


def tasks(path: Path) -> list[GpuModeTask]:
    """The tests, then the benchmarks, of the `task.yml` at `path`."""
    record = documents.from_yaml(path)
    if record.get("multi_gpu", bool, False):
        record.refuse("this task needs several GPUs (`multi_gpu`), and Burnish uses one. Choose another task")
    if (language := record.get("lang", str, "py")) != "py":
        record.refuse(f"`lang` is {language!r}, and Burnish needs a reference in Python. Choose another task")
    files = _files(record, path.absolute().parent)
    tests, benchmarks = record.entries("tests"), record.entries("benchmarks")
    if not tests and not benchmarks:
        record.refuse("there are no `tests` and no `benchmarks`. Add an entry: the arguments of `generate_input`")

    def task(entry: Record, timed: bool) -> GpuModeTask:
        spec = {name: tuple(value) if isinstance(value, list) else value for name, value in entry.fields.items()}
        sizes = {name: value for name, value in spec.items() if name != "seed"}
        return GpuModeTask(
            path=path.absolute(),
            group=path.resolve().parent.parent.name,
            size=math.prod(value for value in tree_leaves(sizes) if isinstance(value, int) and value > 0),
            case=case_name(sizes or spec),
            timed=timed,
            files=tuple(files.items()),
            spec=tuple(spec.items()),
        )

    return told_apart([task(entry, not benchmarks) for entry in tests] + [task(entry, True) for entry in benchmarks])


def _files(record: Record, folder: Path) -> dict[str, Path]:
    harness = record.child("config", required=False).get("main", str, "eval.py")
    files = {}
    for entry in record.entries("files"):
        name, source = entry.get("name", str), entry.get("source", str)
        if source == "@SUBMISSION@" or name == harness or not name.endswith(".py"):
            continue
        if not (folder / source).is_file():
            entry.refuse(f"{source} does not exist. Keep the folder in its problem set, or copy that file too")
        files[name.removesuffix(".py")] = (folder / source).resolve()
    if "reference" not in files:
        record.refuse("`files` has no reference.py. List it: a file with `generate_input` and `ref_kernel`")
    return files

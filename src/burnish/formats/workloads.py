"""Finds a definition's workloads, and the tensors that they keep in files."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from burnish.core.errors import BurnishError
from burnish.formats import documents
from burnish.formats.definition import Definition, Slot
from burnish.formats.documents import Record


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file."""

    path: Path
    key: str

    def load(self, slot: Slot) -> torch.Tensor:
        if not self.path.is_file():
            raise BurnishError(
                f"{self.path}, which holds the input `{slot.name}`, was not found. "
                "Download the data set's blobs, or set FLASHINFER_TRACE_DIR to its folder."
            )
        try:
            with safe_open(self.path, "pt") as file:
                tensor: torch.Tensor = file.get_tensor(self.key).clone()
        except (SafetensorError, OSError) as error:
            raise BurnishError(
                f"Cannot read `{self.key}` from {self.path}: {error}. "
                "Check the key, and run `git lfs pull` if the file is only a pointer."
            ) from None
        if tensor.shape != (slot.shape or ()) or tensor.dtype != slot.dtype:
            raise BurnishError(
                f"{self.path}: `{self.key}` is {tensor.dtype} {list(tensor.shape)}, but the input `{slot.name}` is "
                f"{slot.dtype} {list(slot.shape or ())}. Correct the workload."
            )
        return tensor


def find(path: Path, definition: Definition) -> list[Record]:
    """From the first place that has some: beside the definition, or in its data set's `workloads` folder."""
    folder = path.absolute().parent
    beside = [folder / name for name in (f"{path.stem}.jsonl", "workload.jsonl", "workloads.jsonl")]
    places = [[file] for file in beside if file.is_file()]
    shared = sorted((_root(path) / "workloads").rglob("*.jsonl"))
    places += [[file for file in shared if file.stem == definition.name]]
    places += [shared + sorted(folder.glob("*.jsonl"))]
    for number, files in enumerate(places, start=1):
        unnamed = definition.name if number < len(places) else ""  # in another's file, a line must name the definition
        lines = [line for file in files for line in documents.from_json_lines(file)]
        ours = [line for line in lines if line.get("definition", str, unnamed) == definition.name]
        workloads = [line.child("workload") if line.has("workload") else line for line in ours]
        if workloads:  # a file of traces repeats a workload for each solution
            return list({repr(workload.fields): workload for workload in workloads}.values())
    if definition.variables:
        raise BurnishError(
            f"{path} has no workloads to give the size of `{definition.variables[0]}`. "
            f"Put them in {beside[path.name == 'definition.json']}."
        )
    return [Record({}, str(path))]


def stored(entry: Record, definition_path: Path) -> Stored:
    """Workloads give a path from the data set's root, or from some folder above it."""
    given, root = Path(entry.get("path", str)), _root(definition_path)
    places = [folder / given for folder in (root, *definition_path.absolute().parents, Path.cwd())]
    data_sets = [root, *map(Path, filter(None, [os.environ.get("FLASHINFER_TRACE_DIR")]))]
    places += [folder.joinpath(*given.parts[start:]) for folder in data_sets for start in range(len(given.parts))]
    return Stored(next(filter(os.path.isfile, places), places[0]).absolute(), entry.get("tensor_key", str))


def _root(path: Path) -> Path:
    path = Path(os.path.normpath(path.absolute()))
    return next((folder.parent for folder in path.parents if folder.name == "definitions"), path.parent)

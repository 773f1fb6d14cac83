"""What is searched: a problem in one of the file formats, or a region of a model. Both go to the same referee."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from burnish.core import source
from burnish.core.device import Card
from burnish.core.errors import BurnishError
from burnish.core.precision import Tf32
from burnish.core.task import Task
from burnish.core.tensors import TensorSpec, is_static
from burnish.core.torch_api import tree_map
from burnish.formats import problem
from burnish.formats.base import FileTask
from burnish.formats.flashinfer import DefinitionTask
from burnish.formats.gpu_mode import GpuModeTask
from burnish.judge.lease import Lease
from burnish.judge.settings import allowing_tf32, tf32_allowed, tf32_permissions
from burnish.referee.files import judge_file
from burnish.referee.judgement import Judgement
from burnish.referee.options import Options
from burnish.search.tuner import machine_name

FUNCTION = "graph_forward"
"""What rules call the function that they write."""

_MOST_CASES_SHOWN = 12


class Subject(ABC):
    name: str
    key: str
    reference: str
    """The source of the problem."""
    entry: str
    """What a solution must define, in words."""
    header: str
    """The lines that open that definition, with `inputs` as its arguments."""
    plain: str
    """Source that makes `FUNCTION` the reference itself."""
    takes_self = False
    """Whether that function is a method, which takes the model first."""
    starts: Sequence[str] = ()
    """Solutions that are known already."""

    def __init__(self, tasks: Sequence[Task], device: torch.device, options: Options) -> None:
        self.tasks, self.device, self.options = tasks, device, options
        self.card = Card.of(device)
        self.machine = machine_name(self.card)

    @abstractmethod
    def judge(self, candidate: Path, seed: int | None) -> Judgement: ...

    @abstractmethod
    def shapes(self) -> str:
        """The inputs, in words."""

    @property
    @abstractmethod
    def tf32(self) -> Tf32: ...

    def compiled_source(self) -> str:
        """What Inductor makes of it, where that is short enough to learn from."""
        return ""

    @property
    def conditions(self) -> dict[str, Any]:
        """All that a verdict depends on."""
        options = self.options
        baseline = {"auto": "compile" if self.device.type == "cuda" else "eager"}.get(options.baseline)
        asked = {"baseline": baseline or options.baseline, "tf32": self.tf32.value, "backward": options.backward}
        return {"problem": self.key, "machine": self.machine, **asked}

    @cached_property
    def statement(self) -> str:
        """All that the author of a solution has to know."""
        card, fence = self.card, "````" if "```" in self.reference else "```"
        sizes = f"sm_{card.arch}, {card.processors} SMs, {card.shared_bytes} bytes of shared memory a block"
        rules = [
            f"Inputs: {self.shapes()}",
            f"Device: {card.name} ({sizes if card.arch else f'a CPU, {card.processors} thread(s)'}).",
            self.entry,
            "It is compared with a float64 run on many inputs, with other weights and extreme values among them, and "
            "may be only a few times less accurate than the reference. Cache nothing between calls.",
            f"float32 products {'may' if Tf32.PRODUCTS in self.tf32 else 'must not'} use TF32.",
            *["Its gradients are checked and timed too."] * self.options.backward,
        ]
        return f"{fence}python\n{self.reference.rstrip()}\n{fence}\n\n" + "\n".join(rules)

    def solution(self, definitions: str, body: str) -> str:
        indent = " " * 4 * len(self.header.splitlines())
        return f"{definitions.rstrip()}\n\n\n{self.header}\n{textwrap.indent(body, indent)}\n"


class FileSubject(Subject):
    def __init__(self, tasks: Sequence[FileTask], path: Path, device: torch.device, options: Options) -> None:
        super().__init__(tasks, device, options)
        self.name, self._path, task = str(path), path, tasks[0]
        if isinstance(task, GpuModeTask):
            self.reference = _text(dict(task.files)["reference"])
            self.entry = "Define `custom_kernel(data)`, which returns what `ref_kernel` does."
            self.header = "def custom_kernel(*inputs):"
            self.plain = f"from reference import ref_kernel as {FUNCTION}\n"
        elif isinstance(task, DefinitionTask):
            self.reference = task.source
            self.entry = "Define `run`, with the arguments and results of the reference's."
            self.header, self.plain = "def run(*inputs):", f"{task.source}\n\n{FUNCTION} = run\n"
        else:
            self.reference = _text(task.path)
            self.entry = (
                "Define `class ModelNew`, with the constructor, parameters and `forward` of `Model`. "
                "The names above are defined already, so it may subclass `Model`. Read the weights at each call."
            )
            self.header = "class ModelNew(Model):\n    def forward(self, *inputs):"
            self.plain, self.takes_self = f"{FUNCTION} = Model.forward\n", True
        # The sizes may come from a file beside it, so they count apart from the text.
        self._shapes = self._describe_inputs()
        self.key = source.digest(_text(task.path), self.reference, [each.case for each in tasks], self._shapes)

    def judge(self, candidate: Path, seed: int | None) -> Judgement:
        return judge_file(self.tasks, self._path, candidate, str(self.device), replace(self.options, seed=seed))

    def shapes(self) -> str:
        return self._shapes

    @property
    def tf32(self) -> Tf32:
        with allowing_tf32(self.options.allow_tf32 or tf32_allowed()):
            return tf32_permissions(self.device)

    def _describe_inputs(self) -> str:
        """This runs the problem's code, so that a faulty one is found before a model is paid to solve it."""
        with Lease(self.device).hold(shared=True):
            self.tasks[0].reference(self.device)
            inputs = tree_map(_described, self.tasks[0].inputs(self.device, problem.SEED))
        first = ", ".join(map(str, inputs))
        if len(self.tasks) == 1:
            return f"{first}."
        cases = [task.case for task in self.tasks]
        listed = "; ".join(cases[:_MOST_CASES_SHOWN]) + "; ..." * (len(cases) > _MOST_CASES_SHOWN)
        return f"{first} at the first of {len(cases)} sizes, all of which must work: {listed}."


def _described(leaf: Any) -> Any:
    if is_static(leaf):
        return str(TensorSpec.of(leaf)) + ("" if leaf.is_contiguous() else f" with strides {leaf.stride()}")
    return leaf if isinstance(leaf, int | str | None) else type(leaf).__name__


def _text(path: Path) -> str:
    return problem.read(path).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def read_candidate(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise BurnishError(f"Cannot read the candidate {path}: {error.strerror}. Name one file.") from None
    except UnicodeDecodeError:
        raise BurnishError(f"The candidate {path} is not UTF-8 text. Name its source.") from None

"""A region of a model as a subject, and its kept winner as a candidate for a plan."""

import re
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from burnish.compiler.plans.manifest import decode_problem, encode_problem
from burnish.core import inductor_api, source
from burnish.core.device import Card
from burnish.core.errors import BurnishError
from burnish.core.nouns import Candidate, Problem
from burnish.core.precision import Tf32
from burnish.core.task import Model, Task
from burnish.explore.subjects import FUNCTION, Subject
from burnish.formats import problem as loading
from burnish.judge.inputs import draw_for
from burnish.judge.lease import Lease
from burnish.judge.settings import permitting
from burnish.referee.files import FileLoader
from burnish.referee.hearing import judge
from burnish.referee.judgement import Judgement
from burnish.referee.options import Options
from burnish.search import tuner
from burnish.store.shelf import Shelf

PREFIX = "region:"

_KEEPING_S = 900  # to compile a winner and Inductor's code, and to check and time both

# A plan's kernel is first called on meta tensors, so that Triton compiles it. Code of other kinds would crash there.
_META_GUARD = """

# Added by Burnish.
written_forward = forward


def forward(*inputs):
    if inputs[0].is_meta:
        return None
    return written_forward(*inputs)
"""


@dataclass(frozen=True)
class HotRegion:
    problem: Problem
    count: int
    """Times that one call of the model computes it."""
    ms: float | None
    """Of the best code for it so far. None if the budget ended before it was timed."""
    floor_ms: float | None
    best: Candidate | None
    """None if that code is Inductor's."""
    vendor_call: bool
    """Whether it is one call of a vendor's library, which no kernel has beaten."""

    @property
    def name(self) -> str:
        return PREFIX + self.problem.key

    @property
    def headroom_ms(self) -> float:
        """What one call of the model would save if the region ran at its floor."""
        if self.ms is None or self.floor_ms is None or self.ms <= tuner.NEAR_FLOOR * self.floor_ms:
            return 0.0
        return self.count * (self.ms - self.floor_ms)

    def to_dict(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in ("count", "ms", "floor_ms", "headroom_ms", "vendor_call")}
        best = self.best.name if self.best else "Inductor"
        return {"name": self.name, "title": self.problem.title, "best": best, **figures}

    def save(self, shelf: Shelf) -> None:
        fields = {"source": self.problem.source, "best": self.best and asdict(self.best)}
        shelf.save_region(self.problem.key, encode_problem(self.problem) | fields)


@dataclass(frozen=True, kw_only=True)
class RegionTask(Task):
    problem: Problem

    def reference(self, device: torch.device) -> Model:
        return self.problem.load()

    def inputs(self, device: torch.device, seed: int) -> list[Any]:
        return draw_for(self.problem, "normal", device, seed)

    def candidate(self, path: Path, device: torch.device) -> Model:
        """The rest of the model is compiled for the reference's strides, so a kernel must give those."""
        forward, unchecked = loading.entry(loading.solution(path, device), path, "forward"), list(self.problem.outputs)

        def call(*inputs: torch.Tensor) -> Any:
            outputs = forward(*inputs)
            if unchecked and isinstance(outputs, tuple | list):
                for index, (spec, output) in enumerate(zip(unchecked, outputs, strict=False)):
                    if isinstance(output, torch.Tensor) and output.shape == spec.shape and not spec.describes(output):
                        raise ValueError(f"output {index} has the strides {output.stride()}, not {spec.strides}")
                unchecked.clear()
            return outputs

        return call


class RegionSubject(Subject):
    entry = (
        "Define `forward`, with the reference's arguments. It returns a tuple of new tensors with those strides, "
        "and passes on NaN and infinity as the reference does."
    )
    header = "def forward(*inputs):"

    def __init__(self, name: str, device: torch.device, options: Options) -> None:
        self.name, self.key = name, name.removeprefix(PREFIX)
        self.shelf = Shelf(tuner.machine_name(card := Card.of(device)))
        if (fields := self.shelf.region(self.key)) is None:
            raise BurnishError(
                f"{name} is not a region that was listed on {card.name}. List a model's with `burnish agent regions`."
            )
        if options.backward:
            raise BurnishError("A region is a part of one pass. Leave --backward out.")
        self.problem = decode_problem(fields, fields["source"])
        baseline = "all" if options.baseline == "all" else "compile"  # in a plan it has to beat Inductor
        options = replace(options, baseline=baseline, allow_tf32=Tf32.PRODUCTS in self.problem.tf32)
        super().__init__([RegionTask(problem=self.problem)], device, options)
        self.reference = self.problem.source
        self.plain = f"{self.reference}\n\n{FUNCTION} = forward\n"
        self.starts = [fields["best"]["source"].removesuffix(_META_GUARD)] if fields["best"] else []

    def judge(self, candidate: Path, seed: int | None) -> Judgement:
        (task,), options = self.tasks, replace(self.options, seed=seed)
        replay = f"burnish agent submit {self.name} {candidate} --device {self.device}"
        with permitting(self.problem.tf32):
            return judge([(task, FileLoader.of(task, candidate))], self.device, options, lambda *_: replay)

    def shapes(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec} with strides {spec.strides}" for spec in specs)
            for specs in (self.problem.inputs, self.problem.outputs)
        )
        return f"{inputs}. Outputs: {outputs}."

    @property
    def tf32(self) -> Tf32:
        return self.problem.tf32

    def compiled_source(self) -> str:
        with permitting(self.problem.tf32):
            inputs = [spec.empty(self.device) for spec in self.problem.inputs]
            text = inductor_api.generated_source(self.problem.load(), inputs)
        text = re.split(r"^def (?:get_args|benchmark_compiled_module)\(", text, flags=re.MULTILINE)[0]
        noise = re.compile(r"\s*($|#(?!pragma|include)|from |import |\w+ = torch\.(_C|ops)\.[\w.]+$|\w+_meta=)")
        return "\n".join(line for line in text.splitlines() if not noise.match(line))

    def keep(self, text: str) -> str | None:
        """Let source that the referee has accepted compete for this region in all later plans, or say why it cannot.

        The tuner asks more of a plan's kernel, such as passing on NaN. Its author should hear of that now.
        """
        winner = Candidate(f"kept {source.digest(text)[:8]}", "kernel", text + _META_GUARD)
        with closing(tuner.Tuner(Lease(self.device), _KEEPING_S)) as tuning:
            (outcome,) = tuning.tune([tuner.Task(self.problem, [winner])])
        if outcome.winner is None:
            verdict = outcome.verdicts.get(winner.name)
            return f"as a kernel of a plan it fails: {(verdict and verdict.reason) or outcome.reason}"
        self.shelf.keep(self.key, winner)
        return None

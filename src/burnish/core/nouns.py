"""Problem, Candidate, Verdict and Plan: what proposers, the judge, the store and the compiler pass to each other."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch

from burnish.core import source
from burnish.core.cost import Cost
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec

Forward = Callable[..., Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Problem:
    """A reference in plain PyTorch, as text, and the inputs to draw for it."""

    source: str
    """A module whose `forward(*inputs)` returns a tuple of tensors."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    tf32: Tf32
    cost: Cost
    title: str = field(compare=False)
    finite_inputs: tuple[int, ...] = ()
    """Those that are never drawn with NaN or infinity, since PyTorch's own kernels disagree on what follows."""
    damped_inputs: tuple[int, ...] = ()
    """A recurrence's matrices, which are drawn small. Large ones make it chaotic, and no result could be checked."""
    index_bounds: tuple[tuple[int, int], ...] = ()
    """Inputs that hold indices, each with the size of what it indexes, so that they are drawn from all of it."""

    @cached_property
    def key(self) -> str:
        return source.digest(self.source, self.inputs, self.outputs, self.tf32.value)

    @property
    def may_round(self) -> bool:
        """Whether its arithmetic may be TF32. Only a problem that has a use for cuDNN's permission is given it."""
        return bool(self.tf32)

    @property
    def ranks(self) -> bool:
        """Whether it has a top-k."""
        return "aten.topk." in self.source

    @property
    def cancelling(self) -> tuple[int, ...]:
        """The outputs that the source declares to have lines whose terms may cancel, as a softmax's gradient does.

        Which of two right results is closer on such a line is luck. So a line smaller than its output's root mean
        square is measured against that.
        """
        return getattr(source.load(self.source), "CANCELLING", ())

    def load(self) -> Forward:
        forward: Forward = source.load(self.source).forward
        return forward


@dataclass(frozen=True)
class Candidate:
    """Source that claims to compute a problem."""

    name: str
    kind: Literal["kernel", "rewrite"]
    """A kernel enters the model as a custom op. A rewrite is PyTorch code, which enters as part of the graph."""
    source: str = field(repr=False)
    """A module whose `forward` has the signature of the problem's."""

    @property
    def key(self) -> str:
        return source.digest(self.source)

    @property
    def writes(self) -> Mapping[int, int]:
        """Outputs that are an input with some elements replaced, as a cache is, each with the number of that input.

        A kernel that declares any has a `forward_in_place` too, which its `forward` calls on copies of those inputs.
        """
        return getattr(source.load(self.source), "WRITES", {})

    def load(self) -> Forward:
        forward: Forward = source.load(self.source).forward
        return forward


@dataclass(frozen=True)
class Speedup:
    """A ratio of times from interleaved pairs, with its confidence interval."""

    ratio: float
    low: float
    high: float


@dataclass(frozen=True)
class Verdict:
    """What the judge found about one candidate. Fields that it did not get to are None."""

    accepted: bool
    reason: str = ""
    error: float | None = None
    """Relative to a float64 run, on the first input checked."""
    eager_error: float | None = None
    ms: float | None = None
    speedup: Speedup | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Verdict":
        nested: dict[str, Any] = {"speedup": fields["speedup"] and Speedup(**fields["speedup"])}
        return cls(**fields | nested)


@dataclass(frozen=True)
class Outcome:
    """How the tuning of one problem ended."""

    reason: str
    """Why there is no winner, or empty."""
    winner: Candidate | None = None
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    """By candidate name."""
    baseline_ms: float | None = None
    """Of Inductor's code for the problem."""
    floor_ms: float | None = None
    at_floor: bool = False


@dataclass(frozen=True)
class Plan:
    """Winning candidates, by the key of the problem that each one solves."""

    winners: Mapping[str, Candidate] = field(default_factory=dict)
    device: torch.device | None = None
    """The one that they were judged on. An equal region on another device is not theirs."""
    problems: Mapping[str, Problem] = field(default_factory=dict)
    """Those of the winners, by which a region is found even if no rule or template would cut it out today."""

    @classmethod
    def of(cls, solved: Iterable[tuple[Problem, Candidate]], device: torch.device | None = None) -> "Plan":
        pairs = {problem.key: (problem, winner) for problem, winner in solved}
        winners = {key: winner for key, (_, winner) in pairs.items()}
        return cls(winners, device, {key: problem for key, (problem, _) in pairs.items()})

    @property
    def key(self) -> str:
        winners = sorted((problem, winner.key) for problem, winner in self.winners.items())
        return source.digest(winners, self.device, sorted(self.problems))

    @property
    def solved(self) -> list[tuple[Problem, Candidate]]:
        return [(self.problems[key], winner) for key, winner in self.winners.items()]

    def without(self, *keys: str) -> "Plan":
        return Plan.of((each for each in self.solved if each[0].key not in keys), self.device)

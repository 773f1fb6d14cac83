"""What a check found, as plain data. The field names are those of `--json`."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal


@dataclass
class Diagnosis:
    check: str
    """`values`, `structure`, `contract`, `memory`, `tampering`, `error`, `crash`, `timeout` or `out of memory`."""
    finding: str
    cause: str | None = None
    """The likely one."""
    input: str | None = None
    where: str | None = None
    replay: str | None = None


class RejectionError(Exception):
    def __init__(self, check: str, finding: str, cause: str | None = None, where: str | None = None) -> None:
        super().__init__(finding)
        self.diagnosis = Diagnosis(check, finding, cause, where=where)

    @classmethod
    def of(cls, diagnosis: Diagnosis) -> "RejectionError":
        error = cls(diagnosis.check, diagnosis.finding)
        error.diagnosis = diagnosis
        return error


@dataclass
class Baseline:
    name: str
    ms: float | None = None
    speedup: float | None = None
    """The candidate's, over this baseline."""
    interval: tuple[float, float] | None = None
    rejected: str | None = None


@dataclass
class Kernel:
    """One that a call launches. What could not be read is None."""

    name: str
    own: bool
    """The candidate's, and not PyTorch's or a vendor library's."""
    launches: int | None = None
    ms: float | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    spill_bytes: int | None = None
    """A thread's stack and local memory."""
    tensor_core_instructions: int | None = None
    tma_instructions: int | None = None


@dataclass
class Judgement:
    """The result of `burnish.check`. It is true if the candidate was accepted, and prints as a report."""

    card: str
    software: str
    protocol: int
    seed: int
    status: Literal["accepted", "rejected", "not-judged"] = "not-judged"
    reason: str = ""
    diagnosis: Diagnosis | None = None
    case: str = ""
    inputs: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Inputs that lie outside the reference's domain."""
    error: float | None = None
    eager_error: float | None = None
    repeatable: bool | None = None
    speedup: float | None = None
    """Over the fastest baseline."""
    interval: tuple[float, float] | None = None
    timing: Literal["conclusive", "inconclusive"] | None = None
    ms: float | None = None
    baseline: Baseline | None = None
    baselines: list[Baseline] = field(default_factory=list)
    floor_ms: float | None = None
    floor_fraction: float | None = None
    kernels: list[Kernel] = field(default_factory=list)
    own_share: float | None = None
    """Of the kernels' time."""
    other_users: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    """Faults of the problem."""
    notes: list[str] = field(default_factory=list)
    sweep: dict[str, str] = field(default_factory=dict)
    sanitizer: str | None = None
    profile: dict[str, dict[str, float]] = field(default_factory=dict)
    seconds: float = 0.0
    cases: list["Judgement"] = field(default_factory=list)
    """One for each size, if the problem has several."""

    @property
    def accepted(self) -> bool | None:
        """None if the candidate could not be judged."""
        return None if self.status == "not-judged" else self.status == "accepted"

    def __bool__(self) -> bool:
        return self.status == "accepted"

    def to_dict(self) -> dict[str, Any]:
        return {"accepted": self.accepted} | asdict(self) | {"cases": [case.to_dict() for case in self.cases]}

    def __str__(self) -> str:
        from burnish.referee.text import describe

        return describe(self)

    __repr__ = __str__

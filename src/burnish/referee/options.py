"""What a user may ask of a check."""

from dataclasses import dataclass

from burnish.core.errors import BurnishError

BASELINES = ("auto", "eager", "compile", "all")


@dataclass(frozen=True, kw_only=True)
class Options:
    timeout: float = 300
    """Seconds for each step of the candidate: loading it, or one call."""
    memory_gb: float | None = None
    """Of the host, for the candidate's processes together. By default, half of what there is."""
    baseline: str = "auto"
    allow_tf32: bool = False
    backward: bool = False
    sanitize: bool = False
    profile: bool = False
    sweep: bool = False
    progress: bool = False
    seed: int | None = None
    """Of all inputs. By default it is drawn afresh, so that no candidate can know them."""

    def __post_init__(self) -> None:
        if self.baseline not in BASELINES:
            raise BurnishError(f"Unknown baseline {self.baseline!r}. Use one of {', '.join(BASELINES)}.")
        if not self.timeout > 0:
            raise BurnishError(f"The timeout is {self.timeout}. Give a positive number of seconds.")
        if self.memory_gb is not None and not self.memory_gb > 0:
            raise BurnishError(f"The memory limit is {self.memory_gb}. Give a positive number of GB.")
        if self.seed is not None and not 0 <= self.seed < 2**31:
            raise BurnishError(f"The seed is {self.seed}. Give a whole number from 0 to {2**31 - 1}.")

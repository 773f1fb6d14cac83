"""A problem that a user brought, in whatever format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Model = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """One problem at one size. It pickles, and holds no loaded code, so each process loads what it needs.

    A fault of the problem raises `BurnishError`.
    """

    case: str = ""
    """Tells this size from the problem's others, if it has several."""
    timed: bool = True
    """False for a size that the problem lists for correctness alone."""
    writes_count: bool = True
    """Whether a candidate must write to its inputs what the reference writes. If not, it may."""
    keywords: tuple[str, ...] = ()
    """The names by which the last inputs are passed."""

    @abstractmethod
    def reference(self, device: torch.device) -> Model:
        """With the same weights in every process."""

    @abstractmethod
    def inputs(self, device: torch.device, seed: int) -> list[Any]:
        """The reference's arguments: tensors and scalars, or tuples, lists and dicts of them."""

    @abstractmethod
    def candidate(self, path: Path, device: torch.device) -> Model:
        """The solution in a file, called as the reference is. This runs its code, and lets its exceptions through."""


class MissingToolError(Exception):
    """A candidate needs something that this machine lacks, which is no fault of the candidate."""

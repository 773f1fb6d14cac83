"""A problem and a candidate that are Python objects in the caller's process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from burnish.core.errors import BurnishError
from burnish.core.task import Model, Task
from burnish.core.tensors import TensorSpec
from burnish.referee.calling import replacing, tensors_in


@dataclass(frozen=True)
class Given:
    """A model that needs no loading."""

    model: Model

    def __call__(self, device: torch.device) -> Model:
        return self.model


@dataclass(frozen=True, kw_only=True)
class ObjectTask(Task):
    given: Given
    example: list[Any]

    @classmethod
    def of(cls, reference: Model, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "ObjectTask":
        example = [*args, *kwargs.values()]
        if odd := [each for each in tensors_in(example) if each.layout != torch.strided or each.is_nested]:
            raise BurnishError(f"An input has the layout {odd[0].layout}. Pass its parts as dense tensors.")
        return cls(given=Given(reference), example=example, keywords=tuple(kwargs))

    def reference(self, device: torch.device) -> Model:
        return self.given.model

    def inputs(self, device: torch.device, seed: int) -> list[Any]:
        tensors = (each.detach() for each in tensors_in(self.example))
        return replacing(self.example, dict(enumerate(TensorSpec.of(each).holding(each) for each in tensors)))

    def candidate(self, path: Path, device: torch.device) -> Model:
        raise NotImplementedError("a file does not say how to stand for an object")

    def __getstate__(self) -> dict[str, Any]:
        """Other processes get their inputs from the arbiter."""
        return vars(self) | {"example": []}

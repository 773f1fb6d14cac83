"""PyTorch's private API for sizes that vary: `torch.export`'s declarations, Dynamo's marks, and symbolic numbers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim

_MARK = "_dynamo_weak_dynamic_indices"
_MOST_COMPILATIONS = 64  # of one frame: room for each pattern of sizes of 1, under each variant that shares the frame


@dataclass(frozen=True)
class DeclaredSize:
    """`scale` times a dimension, plus `offset`. The bounds are the dimension's."""

    name: str
    """Empty for `Dim.AUTO` and `Dim.DYNAMIC`."""
    least: int
    most: int | None
    scale: int = 1
    offset: int = 0
    may_be_static: bool = False


def declared_size(given: Any) -> DeclaredSize | None:
    """None if `given` declares no size that varies."""
    if isinstance(given, type(Dim.AUTO)):
        if given.type is Dim.STATIC.type:
            return None
        return DeclaredSize("", given.min or 0, given.max, may_be_static=given.type is Dim.AUTO.type)
    if not isinstance(given, Dim):
        return None
    root, size_at = getattr(given, "root", given), getattr(given, "fn", lambda value: value)
    most = root.max if isinstance(root.max, int) else None
    return DeclaredSize(root.__name__, root.min, most, size_at(1) - size_at(0), size_at(0))


def mark_varying(tensor: torch.Tensor, axis: int) -> None:
    setattr(tensor, _MARK, {axis, *getattr(tensor, _MARK, ())})


@contextmanager
def varying(axes: Iterable[tuple[torch.Tensor, int]]) -> Iterator[None]:
    """A condition for compiling: these axes are symbolic, as is any other size that Dynamo has seen change.

    The marks are taken off again, so that the user's own compilations do not find them on the tensors.
    """
    from torch._dynamo import config

    before: dict[int, tuple[torch.Tensor, set[int] | None]] = {}
    try:
        for tensor, axis in axes:
            before.setdefault(id(tensor), (tensor, getattr(tensor, _MARK, None)))
            mark_varying(tensor, axis)
        limit = max(config.recompile_limit, _MOST_COMPILATIONS)
        with config.patch(automatic_dynamic_shapes=True, recompile_limit=limit):
            yield
    finally:
        for tensor, marks in before.values():
            delattr(tensor, _MARK) if marks is None else setattr(tensor, _MARK, marks)


def always_equal(one: Any, other: Any) -> bool:
    """Whether two sizes are equal in every call. Asking adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(one == other))


class Valuation:
    """What a graph's symbolic sizes were in one run, from its placeholders' fake values and its real inputs."""

    def __init__(self, fakes: Sequence[Any], inputs: Sequence[Any]) -> None:
        self._known: dict[Any, int] = {}
        for fake, real in zip(fakes, inputs, strict=True):
            pairs = zip(fake.shape, real.shape, strict=True) if isinstance(fake, torch.Tensor) else [(fake, real)]
            self._known |= {size.node.expr: number for size, number in pairs if isinstance(size, torch.SymInt)}

    def __call__(self, size: Any) -> int | None:
        """None for one that depends on data."""
        if not isinstance(size, torch.SymInt):
            return int(size)
        found = size.node.expr.subs(self._known)
        return int(found) if found.is_number else None

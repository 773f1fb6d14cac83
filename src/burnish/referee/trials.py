"""The inputs that a candidate is tried on: the problem's own, and edits of them that keep their structure."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from burnish.core.task import Task
from burnish.core.tensors import TensorSpec
from burnish.core.torch_api import tree_leaves, tree_map
from burnish.judge.memory import fingerprint, raw
from burnish.referee.calling import replacing, tensors_in

Edit = Callable[[torch.Tensor, torch.Generator], object]
"""Changes a tensor in place."""

_HUGE = 1e8  # a float this large stands for a mask's infinity
_SAMPLE = 4096
_CHUNK = 1 << 26


def _chunks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(raw(tensor).view(tensor.dtype).split(_CHUNK))


def signed(scale: float = 1.0) -> Edit:
    return lambda tensor, generator: tensor.normal_(0, scale, generator=generator)


def negative(least: float, scale: float) -> Edit:
    return lambda tensor, generator: tensor.normal_(0, scale, generator=generator).abs_().add_(least).neg_()


def scaled(factor: float) -> Edit:
    return lambda tensor, _: tensor.mul_(factor)


def shrunk(tensor: torch.Tensor, generator: torch.Generator) -> None:
    """Each element moves part of the way to zero, so signs and probabilities stay valid."""
    for chunk in _chunks(tensor):
        chunk.mul_(torch.empty_like(chunk).uniform_(0.25, 1, generator=generator))


def shrunk_as_one(tensor: torch.Tensor, generator: torch.Generator) -> None:
    """For inputs whose elements depend on each other, such as a matrix that must be positive definite."""
    tensor.mul_(tensor.new_empty(()).uniform_(0.5, 1, generator=generator))


def tied(tensor: torch.Tensor, generator: torch.Generator) -> None:
    tensor.normal_(generator=generator).round_()


def with_zero_rows(tensor: torch.Tensor, generator: torch.Generator) -> None:
    tensor.normal_(generator=generator)[:1].zero_()


def few_moved(tensor: torch.Tensor, generator: torch.Generator) -> None:
    """Two short runs in the middle change places, which leaves the ends, the sum and most samples as they were."""
    bits = raw(tensor)
    count, first, second = max(len(bits) // 97, 1), len(bits) * 3 // 7, len(bits) * 5 // 7
    bits[first : first + count], bits[second : second + count] = (
        bits[second : second + count].clone(),
        bits[first : first + count].clone(),
    )


def shuffled(tensor: torch.Tensor, generator: torch.Generator) -> None:
    """Along the first axis. Values that were distinct stay so; a vector with repeats is drawn with replacement."""
    lines = tensor.squeeze()
    lines = lines.view(torch.uint8) if lines.itemsize == 1 else lines
    if lines.dim() == 1 and len(lines[:_SAMPLE].unique()) < len(lines[:_SAMPLE]):
        order = torch.randint(len(lines), (len(lines),), generator=generator, device=lines.device)
    else:
        order = torch.randperm(len(lines), generator=generator, device=lines.device)
        order = order.roll(1) if bool((order.diff() > 0).all()) else order
    lines.copy_(lines[order])


def thinned(tensor: torch.Tensor, generator: torch.Generator) -> None:
    """For a mask that is the same everywhere. The first of each row stays, so that no row is masked whole."""
    rest = tensor[..., 1:]
    rest ^= torch.rand(rest.shape, generator=generator, device=rest.device) < 0.25


class Kind(enum.Enum):
    FREE = enum.auto()
    """Floats that may take any value, as far as is known."""
    BOUNDED = enum.auto()
    """Floats that keep their signs: scalars such as a scale, and those that the reference cannot take otherwise."""
    DISCRETE = enum.auto()
    """Indices, labels and masks, whose values are only moved."""
    UNIFORM_MASK = enum.auto()
    FIXED = enum.auto()
    """Offsets, causal masks and scratch space, which a kernel may rely on."""


@dataclass(frozen=True)
class Trial:
    name: str
    draw: int = 0
    """Which of the problem's own draws it starts from."""
    edits: Mapping[int, tuple[Edit, ...]] = field(default_factory=dict)
    """By the input's number."""
    cause: str | None = None
    """What is likely wrong with a candidate that gets this far and fails here."""
    is_extreme: bool = False
    is_fresh: bool = False
    """Whether the inputs come at new addresses."""
    scales_floats: bool = False
    """Whether the Python floats among the arguments are changed."""


class Draws:
    """Makes a trial's inputs anew whenever they are needed, since they may be too large to keep."""

    def __init__(self, task: Task, device: torch.device, seed: int) -> None:
        self._task, self._device, self._seed = task, device, seed
        self._kept: list[Any] | None = None
        marks = [list(map(fingerprint, tensors_in(self._own(draw)))) for draw in (0, 1)]
        inputs = self._own(0)
        tensors = tensors_in(inputs)
        if not all(map(torch.equal, marks[0], map(fingerprint, tensors))):  # the problem ignores the seed
            self._kept, marks[1] = inputs, marks[0]
        self.repeats = [torch.equal(first, second) for first, second in zip(*marks, strict=False)]
        """For each input, whether the problem gives the same every time."""
        self.specs = [TensorSpec.of(each) for each in tensors]
        self.kinds = [_kind_of(_distinct(each)) for each in tensors]
        self.has_floats = any(type(leaf) is float for leaf in tree_leaves(inputs))
        self._structures = [
            _Structure.of(_distinct(each)) if kind is Kind.FREE else _Structure()
            for each, kind in zip(tensors, self.kinds, strict=True)
        ]
        self.mild_edit: Edit = shrunk

    def numbers(self, *kinds: Kind) -> list[int]:
        return [number for number, kind in enumerate(self.kinds) if kind in kinds]

    def ordinary(self, name: str, draw: int, **details: Any) -> Trial:
        """Another of the problem's draws, in which the inputs that it always repeats are varied too."""
        floats = self.numbers(Kind.FREE, Kind.BOUNDED)
        edits = {number: (self.mild_edit,) for number in floats if self.repeats[number]}
        if not floats:
            edits = {number: (shuffled,) for number in self.numbers(Kind.DISCRETE) if self.repeats[number]}
        return Trial(name, draw, edits, **details)

    def make(self, trial: Trial) -> list[Any]:
        inputs = self._own(trial.draw)
        tensors = tensors_in(inputs)
        for number, edits in trial.edits.items():
            values = _distinct(tensors[number])
            generator = torch.Generator(values.device).manual_seed(hash((self._seed, trial.draw, number)) % 2**63)
            for edit in edits:
                self._structures[number].keep_through(edit, values, generator)
        return (
            tree_map(lambda leaf: 0.75 * leaf if type(leaf) is float else leaf, inputs)
            if trial.scales_floats
            else inputs
        )

    def _own(self, draw: int) -> list[Any]:
        """Each tensor is plain and has its memory to itself, so that it can be edited."""
        inputs = self._kept or self._task.inputs(self._device, (self._seed + draw) % 2**31)
        seen, owned = set[int](), {}
        for number, tensor in enumerate(tensors_in(inputs)):
            address, owned[number] = tensor.untyped_storage().data_ptr(), tensor.detach().resolve_conj()
            if self._kept or address in seen:
                owned[number] = TensorSpec.of(tensor).holding(owned[number])
            seen.add(address)
        return replacing(inputs, owned)


def _distinct(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor[tuple(slice(size) for size in TensorSpec.of(tensor).distinct_shape)]
    return torch.view_as_real(values) if values.is_complex() else values


def _kind_of(tensor: torch.Tensor) -> Kind:
    is_float = tensor.is_floating_point() and tensor.itemsize > 1
    if tensor.numel() <= 1:
        return Kind.BOUNDED if is_float and tensor.numel() else Kind.FIXED
    levels = len(raw(tensor)[:: max(tensor.numel() // _SAMPLE, 1) | 1].unique())
    if is_float and (levels != 2 or tensor.numel() < 16):
        return Kind.FREE
    if tensor.is_floating_point() and not is_float:
        return Kind.DISCRETE
    if tensor.dtype is torch.bool and levels == 1:
        return Kind.UNIFORM_MASK
    lines = tensor.squeeze()
    is_sorted = lines.dim() == 1 and bool((lines[1:] >= lines[:-1]).all())
    is_banded = lines.dim() >= 2 and min(lines.shape[-2:]) > 2 and torch.equal(lines[..., 1:, 1:], lines[..., :-1, :-1])
    return Kind.FIXED if is_sorted or is_banded else Kind.DISCRETE


@dataclass(frozen=True)
class _Structure:
    """What a kernel may rely on in an input of floats."""

    has_zeros: bool = False
    """Many, as in a triangular or sparse matrix."""
    has_huge: bool = False
    is_symmetric: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Structure":
        nonzero = sum(int(chunk.count_nonzero()) for chunk in _chunks(tensor)) / len(raw(tensor))
        is_square = tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2] > 1
        is_flat = bool(tensor.amax() == tensor.amin())
        return cls(
            0 < nonzero <= 0.75,
            not is_flat and not max(-float(tensor.amin()), float(tensor.amax())) < _huge(tensor),
            not is_flat and is_square and torch.equal(tensor, tensor.mT),
        )

    def keep_through(self, edit: Edit, tensor: torch.Tensor, generator: torch.Generator) -> None:
        zeros = tensor == 0 if self.has_zeros else None
        huge = ~(tensor.abs() < _huge(tensor)) if self.has_huge else None
        kept = None if huge is None else tensor[huge]
        edit(tensor, generator)
        if huge is not None and kept is not None:
            tensor.masked_fill_(~(tensor.abs() < _huge(tensor)), 0)[huge] = kept
        if zeros is not None:
            tensor.masked_fill_(zeros, 0)
        if self.is_symmetric:
            tensor.copy_(tensor.triu() + tensor.triu(1).mT)


def _huge(tensor: torch.Tensor) -> float:
    return min(_HUGE, torch.finfo(tensor.dtype).max / 2)

"""Finds where a candidate keeps each of the reference's weights, so that both can be given others."""

import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn import Module, Parameter

from burnish.core.task import Model

_SAMPLES = 64
_MOST_PERMUTED_DIMS = 5
_MOST_OFFSETS = 64


@dataclass(frozen=True)
class Weight:
    """One of the reference's, known by a sample of its values."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_parameter: bool
    sample: tuple[float, ...]

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Weight":
        is_parameter = isinstance(tensor, Parameter)
        return cls(name, tuple(tensor.shape), tensor.dtype, tensor.device, is_parameter, _sample(tensor))

    @property
    def likeness(self) -> tuple[object, ...]:
        """Equal for weights that only their names tell apart, such as the ones that every norm starts with."""
        return math.prod(self.shape), self.dtype, self.is_parameter, self.sample


def _sample(tensor: torch.Tensor) -> tuple[float, ...]:
    places = [index * 2654435761 % tensor.numel() for index in range(_SAMPLES)]
    return tuple(tensor.detach().take(torch.tensor(places, device=tensor.device)).nan_to_num().tolist())


@dataclass(frozen=True)
class Place:
    """A tensor that holds a weight: as it is, with its axes in another order, or as one of several joined."""

    tensor: torch.Tensor
    order: tuple[int, ...] | None = None
    part: slice | None = None

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        """The weight's elements in the tensor, or in its gradient."""
        if self.part is not None:
            return whole.reshape(-1)[self.part]
        return whole if self.order is None else whole.permute(self.order)

    def write(self, values: torch.Tensor) -> None:
        """As `load_state_dict` does, so that a cache that watches the version counter sees it."""
        with torch.no_grad():
            view = self.within(self.tensor)
            view.copy_(values.reshape(view.shape))

    def holds(self, weight: Weight) -> bool:
        view = self.within(self.tensor)
        if view.numel() != math.prod(weight.shape) or not view.is_floating_point() or view.itemsize < 2:
            return False
        return _sample(view) == weight.sample


@dataclass(frozen=True)
class Matched:
    """What the arbiter is told of a `Matching`, by the weights' numbers."""

    leaders: list[int]
    adopted: list[int]
    missing: list[int]

    def group(self, leader: int) -> list[int]:
        return [index for index, each in enumerate(self.leaders) if each == leader]


class Matching:
    """By value, and failing that by name or by shape in order. Weights that cannot be told apart move as one."""

    def __init__(self, model: Model, weights: Sequence[Weight]) -> None:
        self.places: dict[int, list[Place]] = {}
        self.leaders = list(range(len(weights)))
        """For each weight, the first that it cannot be told from. That one has the places of all."""
        self.adopted: list[int] = []
        """Weights that start with other values in the candidate."""
        self._weights, self._free = weights, _tensors_of(model) if weights else {}
        self._by_name()
        self._by_value()
        self._as_parts()
        self._by_shape()

    @property
    def missing(self) -> list[int]:
        return [index for index, leader in enumerate(self.leaders) if leader not in self.places]

    def _by_name(self) -> None:
        for index, weight in enumerate(self._weights):
            if weight.name in self._free and (place := _locate(self._free[weight.name], weight)):
                self.places[index] = [place]
                del self._free[weight.name]

    def _by_value(self) -> None:
        groups = defaultdict(list)
        for index in self.missing:
            groups[self._weights[index].likeness].append(index)
        for group in sorted(groups.values(), key=lambda group: not self._weights[group[0]].is_parameter):
            weight = self._weights[group[0]]
            found = {name: place for name, tensor in self._free.items() if (place := _locate(tensor, weight))}
            alike = [name for name in found if isinstance(self._free[name], Parameter) == weight.is_parameter]
            if names := alike if len(alike) >= len(group) else list(found):
                self.places[group[0]] = [found[name] for name in names]
                self._free = {name: tensor for name, tensor in self._free.items() if name not in names}
                for index in group:
                    self.leaders[index] = group[0]

    def _as_parts(self) -> None:
        for index in self.missing:
            weight = self._weights[index]
            places = (place for tensor in self._free.values() for place in _parts(tensor, weight))
            if len(set(weight.sample)) > 1 and (place := next((each for each in places if each.holds(weight)), None)):
                self.places[index] = [place]

    def _by_shape(self) -> None:
        for index in self.missing:
            weight = self._weights[index]
            fitting = [
                name
                for name, tensor in self._free.items()
                if (tensor.shape, tensor.dtype) == (weight.shape, weight.dtype)
                and (name == weight.name or (weight.is_parameter and isinstance(tensor, Parameter)))
            ]
            if fitting:
                self.places[index] = [Place(self._free.pop(weight.name if weight.name in fitting else fitting[0]))]
                self.adopted.append(index)


def _tensors_of(model: Model) -> dict[str, torch.Tensor]:
    """What `load_state_dict` could reach. A function's weights are whatever parameters exist in its process."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, Module):
        return dict(owner.named_parameters()) | dict(owner.named_buffers())
    gc.collect()
    everything = gc.get_objects()
    tensors = [item for item in everything if type(item) is Parameter]
    tensors += [each for item in everything if issubclass(type(item), Module) for each in item.buffers(False)]
    return {f"#{index}": tensor for index, tensor in enumerate(tensors)}


def _locate(tensor: torch.Tensor, weight: Weight) -> Place | None:
    if tensor.numel() != math.prod(weight.shape):
        return None
    orders = itertools.permutations(range(tensor.dim())) if tensor.dim() <= _MOST_PERMUTED_DIMS else ()
    places = (Place(tensor, order) for order in (None, *orders))
    return next((place for place in places if place.holds(weight)), None)


def _parts(tensor: torch.Tensor, weight: Weight) -> Iterator[Place]:
    if tensor.is_contiguous() and tensor.dtype == weight.dtype:
        for start in (tensor.detach().view(-1) == weight.sample[0]).nonzero()[:_MOST_OFFSETS, 0].tolist():
            yield Place(tensor, part=slice(start, start + math.prod(weight.shape)))

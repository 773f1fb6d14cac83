"""How a call, a model and a graph are recognized again, in this process or another. None of it holds a weight."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule
from torch.nn import Module

from burnish.core import source, torch_api
from burnish.core.precision import Tf32
from burnish.core.task import Model
from burnish.core.tensors import dtype_name

Signature = list[Any]
"""What a static compilation is specialized on, as far as it commonly changes from call to call. JSON can hold it."""

SHAPE_START = 2
"""In a signature a tensor is a list: its device, its dtype, and then its sizes."""

_DEEPEST_OBJECT = 4  # objects within objects, as in a key-value cache
_EMPTY = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_TENSOR = frozenset({torch.Tensor})
_LAYOUT = attrgetter("shape", "dtype", "is_cuda")


def leaves_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    if not kwargs and _TENSOR.issuperset(map(type, args)):
        return args
    leaves: list[Any] = []
    for item in (*args, *(each for name in sorted(kwargs) for each in (name, kwargs[name]))):
        if type(item) in _EMPTY or isinstance(item, torch.Tensor):
            leaves.append(item)
            continue
        for leaf in torch_api.tree_leaves(item):
            leaves.append(leaf)
            _add_tensors_within(leaf, leaves, 1)
    return leaves


def _add_tensors_within(leaf: Any, found: list[Any], depth: int) -> None:
    if not callable(leaf) and depth <= _DEEPEST_OBJECT and not isinstance(leaf, torch.Tensor):
        _add_tensors(getattr(leaf, "__dict__", {}).values(), found, depth)


def _add_tensors(items: Iterable[Any], found: list[Any], depth: int) -> None:
    """A cache is walked for every token, so the common types do not go through `tree_leaves`."""
    for item in items:
        kind = type(item)
        if kind is torch.Tensor:
            found.append(item)
        elif kind is list:
            _add_tensors(item, found, depth)
        elif kind not in _EMPTY:
            for leaf in torch_api.tree_leaves(item):
                found += [leaf] * isinstance(leaf, torch.Tensor)
                _add_tensors_within(leaf, found, depth + 1)


def signature_of(leaves: Sequence[Any]) -> Signature:
    return list(map(_kind, leaves))


class QuickKeys:
    """Keys that are equal only for equal signatures, and quicker to make.

    An object whose tensors all have fixed addresses, such as a static cache, is looked into once. Should it change,
    a call would merely take another shape's route, whose code still has Dynamo's guards.
    """

    def __init__(self) -> None:
        self._residents: dict[int, str] = {}

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[object, ...]:
        if not kwargs and _TENSOR.issuperset(map(type, args)):
            return tuple(map(_LAYOUT, args))
        return *map(self._part, args), tuple(kwargs), *map(self._part, kwargs.values())

    def _part(self, item: Any) -> object:
        if isinstance(item, torch.Tensor):
            return _LAYOUT(item)
        if type(item) in _EMPTY:
            return _kind(item)
        if known := self._residents.get(id(item)):
            return known
        leaves = leaves_of((item,), {})
        part = tuple([_LAYOUT(leaf) if isinstance(leaf, torch.Tensor) else _kind(leaf) for leaf in leaves])
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not (tensors and hasattr(item, "__weakref__") and all(map(torch_api.has_fixed_address, tensors))):
            return part
        weakref.finalize(item, self._residents.pop, id(item), None)
        return self._residents.setdefault(id(item), repr(part))  # a string keeps its hash


def describe(signature: Signature) -> str:
    """Such as `int64[8, 128], 'use_cache', False`."""
    return ", ".join(f"{kind[1]}{kind[SHAPE_START:]}" if isinstance(kind, list) else kind for kind in signature)


def _kind(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return ["cuda" if leaf.is_cuda else "cpu", dtype_name(leaf.dtype), *leaf.shape]
    return repr(leaf) if isinstance(leaf, int | float | str | None) else type(leaf).__name__


def outline_of(model: Model) -> dict[str, str]:
    """The kind of each module and the layout of each weight, by name. The model itself has the empty name."""
    owner = getattr(model, "__self__", model)
    outline = {"": getattr(model, "__name__", type(model).__name__)}
    if isinstance(owner, Module):
        outline |= {name: type(module).__name__ for name, module in owner.named_modules() if name}
        weights = owner.named_parameters(remove_duplicate=False)
        outline |= {name: f"{dtype_name(weight.dtype)}{list(weight.shape)}" for name, weight in weights}
    return outline


def graph_key(module: GraphModule, tf32: Tf32) -> str:
    """Of a graph from Dynamo, with the settings that decide its regions. The names of variables do not enter it."""
    steps = [
        (getattr(node.target, "__name__", node.target) if node.op.startswith("call") else node.op, _layout(node))
        for node in module.graph.nodes
    ]
    return source.digest(steps, tf32.value)


def _layout(node: torch.fx.Node) -> str:
    fake = node.meta.get("example_value")
    return f"{fake.dtype} {fake.shape} {fake.device.type}" if isinstance(fake, torch.Tensor) else ""

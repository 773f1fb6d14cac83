"""Tells when a call may skip PyTorch's dispatcher, which takes longer than a decoding kernel does."""

from collections.abc import Sequence
from types import GenericAlias
from typing import Any

import torch
from torch import Tensor

from burnish.core.torch_api import is_ordinary, is_unobserved, schema_arguments

_TYPES: dict[str, set[object]] = {
    "Tensor": {Tensor, torch.nn.Parameter},
    "int": {int},
    "float": {float},
    "bool": {bool},
    "str": {str},
    "ScalarType": {torch.dtype},
    "List[int]": {list, list[int]},
    "List[float]": {list, list[float]},
}


class PlainCalls:
    """Those that the dispatcher would pass on untouched: it would convert no argument, and nothing would see the op."""

    def __init__(self, overload: Any) -> None:
        self._types = [_types_of(argument.real_type) for argument in schema_arguments(overload)]

    def include(self, args: Sequence[Any]) -> bool:
        return is_unobserved() and all(map(_is_plain, args, self._types))


def are_plain(tensors: Sequence[Tensor]) -> bool:
    return all(_is_plain(each, _TYPES["Tensor"]) for each in tensors)


def _types_of(kind: Any) -> set[object]:
    if isinstance(kind, torch.OptionalType):
        return {type(None), *_types_of(kind.getElementType())}
    return _TYPES.get(str(kind), set())


def _is_plain(item: Any, types: set[object]) -> bool:
    if type(item) not in types:
        return False
    if isinstance(item, Tensor):
        return is_ordinary(item)
    return not isinstance(item, list) or all(GenericAlias(list, type(each)) in types for each in item)

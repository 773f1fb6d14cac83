"""Tells when a call may skip PyTorch's dispatcher, which takes longer than a decoding kernel does."""

from collections.abc import Hashable, Sequence
from types import GenericAlias
from typing import Any

import torch
from torch import Tensor

from burnish.core.torch_api import is_ordinary, is_unobserved, schema_arguments

_TENSORS: set[object] = {Tensor, torch.nn.Parameter}
_TYPES: dict[str, set[object]] = {
    "Tensor": _TENSORS,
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

    def signature(self, args: Sequence[Any]) -> Hashable | None:
        """All that an op's checks and its choice of a kernel may depend on, or None if the call is not plain."""
        if not is_unobserved():
            return None
        found: list[Hashable] = []
        for item, types in zip(args, self._types, strict=False):
            if (kind := type(item)) not in types:
                return None
            if kind in _TENSORS:
                if not is_ordinary(item):
                    return None
                found += item.device, item.dtype, item.shape, item.stride()
            elif kind is list:
                if not all(GenericAlias(list, type(each)) in types for each in item):
                    return None
                found.append(tuple(item))
            else:
                found.append(item)
        return tuple(found)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    return all(type(each) in _TENSORS and is_ordinary(each) for each in tensors)


def _types_of(kind: Any) -> set[object]:
    if isinstance(kind, torch.OptionalType):
        return {type(None), *_types_of(kind.getElementType())}
    return _TYPES.get(str(kind), set())

"""Addresses as the kernels write them, over `head`, `rows`, `keys`, `dims` and `cols`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from burnish.codegen.addressing import offset_terms
from burnish.codegen.attention import digits
from burnish.codegen.attention.digits import Address, Digit, Dim, Index
from burnish.codegen.attention.operands import Operand
from burnish.codegen.attention.spec import Attention
from burnish.core.tensors import ALIGNMENT_BYTES

_MOST_OUTER_DIMS = 3  # the copy engine takes five dimensions, and a block of keys has two


def offset(attention: Attention, address: Address) -> str:
    """`rows` and `keys` must be in range, or be masked."""
    parts = [("head", attention.head_axes), ("rows", attention.row_axes)]
    others: list[tuple[str, Index, int]] = [
        ("keys", "key", attention.keys),
        ("dims", "depth", attention.depth),
        ("cols", "width", attention.width),
    ]
    parts += [(name, digits.cut(index, size, (digit for digit, _ in address)) or ()) for name, index, size in others]
    return " + ".join(term for name, axes in parts for term in offset_terms(name, _dims(address, axes))) or "0"


def count_among(name: str, axes: Dim, some: Dim) -> str:
    """Where `name` counts through `axes`, the number that counts through `some` of them."""
    return _sum(offset_terms(name, [(axis.size, _place(axis, some) if axis in some else 0) for axis in axes]), name)


def first_among(name: str, some: Dim, axes: Dim) -> str:
    """The inverse of `count_among`, with the other axes at 0."""
    return _sum(offset_terms(name, [(axis.size, _place(axis, axes)) for axis in some]), name)


def every_element(name: str, address: Address) -> tuple[int, str]:
    """How many elements an address reaches, and the offset of the one that `name` counts to in memory's order."""
    dims = sorted(((digit.size, stride) for digit, stride in address), key=lambda dim: -dim[1])
    return math.prod(size for size, _ in dims), _sum(offset_terms(name, dims), name)


@dataclass(frozen=True)
class Descriptor:
    """A tensor as the tensor copy engine sees it: [outer..., keys or rows, vector]."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    coordinates: tuple[str, ...]
    """Of a head, along the outer dimensions."""


def descriptor(attention: Attention, operand: Operand) -> Descriptor | None:
    """Of keys or values. None unless vectors are contiguous and all of them start on 16-byte boundaries."""
    outer = tuple((digit, stride) for digit, stride in operand.address if digit.index == "query")
    keys = [(digit.size, stride) for digit, stride in operand.address if digit.index == "key"]
    return _descriptor(attention, operand, outer, keys)


def row_descriptor(attention: Attention, operand: Operand) -> Descriptor | None:
    """Of a tensor with a vector for each row, which also needs one stride from row to row."""
    if (stride := _row_stride(attention, operand.address)) is None:
        return None
    return _descriptor(attention, operand, _along_heads(attention, operand.address), [(attention.rows, stride)])


def tile_descriptor(attention: Attention, address: Address) -> Descriptor | None:
    """Of an aligned bias, as [outer..., rows, keys]."""
    stride, outer = _row_stride(attention, address), _along_heads(attention, address)
    if stride is None or len(outer) > _MOST_OUTER_DIMS or (Digit("key", 1, attention.keys), 1) not in address:
        return None
    return _described(attention, outer, [(attention.rows, stride), (attention.keys, 1)])


def _row_stride(attention: Attention, address: Address) -> int | None:
    rows = _dims(address, attention.row_axes)
    is_even = rows and rows[-1][1] and all(a[1] == b[0] * b[1] for a, b in itertools.pairwise(rows))
    return rows[-1][1] if is_even else None


def _along_heads(attention: Attention, address: Address) -> Address:
    strides = [stride for _, stride in _dims(address, attention.head_axes)]
    return digits.address(tuple((axis,) for axis in attention.head_axes), strides)


def _descriptor(
    attention: Attention, operand: Operand, outer: Address, lines: Sequence[tuple[int, int]]
) -> Descriptor | None:
    vector = [(digit.size, stride) for digit, stride in operand.address if digit.index in ("depth", "width")]
    if len(outer) > _MOST_OUTER_DIMS or not operand.is_matrix or not lines or [each[1] for each in vector] != [1]:
        return None
    steps = [stride * operand.spec.dtype.itemsize for _, stride in (*outer, *lines)]
    if operand.spec.misalignment or any(step % ALIGNMENT_BYTES for step in steps):
        return None
    return _described(attention, outer, [*lines, *vector])


def _described(attention: Attention, outer: Address, inner: Sequence[tuple[int, int]]) -> Descriptor:
    coordinates = tuple(offset(attention, ((digit, 1),)) for digit, _ in reversed(outer))
    sizes, strides = zip(*((digit.size, stride) for digit, stride in reversed(outer)), *inner, strict=True)
    return Descriptor(sizes, strides, coordinates)


def _dims(address: Address, axes: Dim) -> list[tuple[int, int]]:
    return [(axis.size, digits.stride_along(address, axis)) for axis in axes]


def _place(axis: digits.Digit, axes: Dim) -> int:
    return math.prod(inner.size for inner in axes[axes.index(axis) + 1 :])


def _sum(terms: Sequence[str], name: str) -> str:
    return " + ".join(terms) or f"{name} * 0"

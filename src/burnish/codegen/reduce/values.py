"""A region as expressions over rows and columns, with its views gone and its tensors reduced to strides."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch.fx import Node


@dataclass(frozen=True)
class Term:
    """`index // divisor % size * stride`, a part of an offset."""

    divisor: int
    size: int
    stride: int


@dataclass(frozen=True)
class Access:
    """Where a tensor keeps the element of a row and a column."""

    tensor: str
    dtype: torch.dtype
    row: tuple[Term, ...]
    col: tuple[Term, ...]
    is_full: bool
    """Whether no two elements of the frame share a place, so that it streams through the cache."""


@dataclass(frozen=True, eq=False)
class Value:
    operands: tuple["Value", ...]

    @cached_property
    def varies(self) -> bool:
        """Whether it differs along a row."""
        return any(operand.varies for operand in self.operands)


@dataclass(frozen=True, eq=False)
class Load(Value):
    access: Access

    @cached_property
    def varies(self) -> bool:
        return bool(self.access.col)


@dataclass(frozen=True, eq=False)
class Constant(Value):
    number: float
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Pointwise(Value):
    """Its operands are those of `node.all_input_nodes`."""

    node: Node


@dataclass(frozen=True, eq=False)
class Statistic(Value):
    """One number for each row of its operand."""

    kind: str
    correction: float
    varies = False


@dataclass(frozen=True, eq=False)
class Pick(Value):
    """The first operand at the column that the second names."""

    varies = False

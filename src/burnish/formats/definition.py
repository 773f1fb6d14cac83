"""The definition of a FlashInfer-Bench or SOL-ExecBench problem: named axes, typed inputs and outputs, a reference."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from burnish.formats import documents, problem
from burnish.formats.documents import Record

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: float(base) ** exponent,  # a float overflows where an integer would take hours
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


@dataclass(frozen=True)
class Slot:
    """An input or output, at one workload's sizes."""

    name: str
    shape: tuple[int, ...] | None
    """None for a Python scalar."""
    dtype: torch.dtype
    description: str


class Definition:
    def __init__(self, path: Path) -> None:
        self._record = record = documents.from_json(path)
        if record.has("sources") and not record.has("reference"):
            record.refuse("this is a solution, not a problem. Name its definition")
        self.name = record.get("name", str, path.stem)
        self.op_type = record.get("op_type", str, "")
        self.reference = record.get("reference", str)
        self.custom_inputs = record.get("custom_inputs_entrypoint", str, "")
        self._axes = record.child("axes").children()
        problem.check_syntax(self.reference, f"{path}, `reference`")
        for axis in self._axes.values():
            if (kind := axis.get("type", str)) not in ("const", "var", "expr"):
                axis.refuse(f"the type {kind!r} is unknown. Use const, var or expr")
        self.variables = [name for name, axis in self._axes.items() if axis.get("type", str) == "var"]

    def axes(self, given: Record) -> dict[str, int]:
        """Every axis, from a workload's values of the variable ones."""
        sizes = {name: given.get(name, int) for name in [*self.variables, *given.fields]}
        sizes |= {name: axis.get("value", int) for name, axis in self._axes.items() if axis.get("type", str) == "const"}
        for name, axis in self._axes.items():
            if axis.get("type", str) == "expr":
                sizes[name] = _size(axis, sizes)
        if name := next((name for name, size in sizes.items() if size < 0), ""):
            given.refuse(f"the axis `{name}` comes to {sizes[name]}. A size cannot be negative")
        return sizes

    def slots(self, side: str, axes: Mapping[str, int]) -> tuple[Slot, ...]:
        """`side` is `inputs` or `outputs`."""
        return tuple(
            Slot(name, _shape(entry, axes), _dtype(entry), entry.get("description", str, ""))
            for name, entry in self._record.child(side).children().items()
        )


def _size(axis: Record, sizes: Mapping[str, int]) -> int:
    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name) if name in sizes:
                return sizes[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(operand))
        raise ValueError(f"`{ast.unparse(node)}` is not a number, a known axis or arithmetic")

    text = axis.get("expression", str)
    try:
        if (size := value(ast.parse(text.strip(), mode="eval").body)) != int(size):
            raise ValueError(f"{size} is not a whole number")
    except (SyntaxError, ValueError, TypeError, ArithmeticError) as error:
        axis.refuse(f"cannot evaluate {text!r}: {error}. Use numbers, earlier axes and + - * / // % **")
    return int(size)


def _shape(entry: Record, axes: Mapping[str, int]) -> tuple[int, ...] | None:
    names = entry.strings("shape")
    if unknown := [name for name in names if name not in axes and not name.isdecimal()]:
        entry.refuse(f"the axis `{unknown[0]}` is not defined. Add it to `axes`")
    return tuple(axes[name] if name in axes else int(name) for name in names) if entry.has("shape") else None


def _dtype(entry: Record) -> torch.dtype:
    name = entry.get("dtype", str)
    dtype = vars(torch).get("float4_e2m1fn_x2" if name == "float4_e2m1" else name)
    if not isinstance(dtype, torch.dtype):
        entry.refuse(f"the dtype {name!r} is unknown. Use one of PyTorch's, such as float32, bfloat16 or int32")
    return dtype

"""What follows a region's products, as lines of Triton."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.codegen import pointwise
from burnish.codegen.matmul.frame import Access
from burnish.codegen.matmul.reducing import is_fold, shifted_exp
from burnish.codegen.reduce.ops import Reducer, constant
from burnish.core.graphs import Product, arguments, outputs_of, shape, value
from burnish.core.tensors import TensorSpec


@dataclass(frozen=True)
class Side:
    """A tensor that the epilogue loads or stores."""

    tensor: str
    variable: str
    """The epilogue's name for its tile."""
    spec: TensorSpec
    access: Access


@dataclass(frozen=True)
class Fold:
    """One float32 for each row of a tile, which can be joined with those of the tiles beside it."""

    name: str
    kind: str
    """`sum`, `max`, `min`, `pick` for the element in one column, or `exp` for the sum of exp(operand - its maximum)."""
    operand: str
    given: str = ""
    """The variable with the column to pick, or the name of the fold with the maximum."""


@dataclass(frozen=True)
class Reduced:
    """The part of an epilogue that follows its reductions."""

    folds: tuple[Fold, ...]
    loads: tuple[Side, ...]
    lines: tuple[str, ...]
    """Assignments that lead from the folds of whole rows and the loads to the stores."""


class Stage:
    """Loads and assignments over one frame: the product's, or that of its rows."""

    def __init__(self, frame: Sequence[int], inputs: Mapping[Node, str]) -> None:
        self.frame = frame
        self.loads: dict[tuple[Node, Access], Side] = {}
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        self._inputs = inputs

    def read(self, source: Node, user: Node, frame: Sequence[int] | None = None) -> str:
        """The variable with an operand of `user`, which is loaded if it comes from outside."""
        if source in self.names:
            return self.names[source]
        if source not in self._inputs:
            return self.names.setdefault(source, self.let(_scalar(source)))
        access = Access.of(value(source), shape(user), frame or self.frame)
        side = Side(self._inputs[source], f"x{len(self.loads)}", TensorSpec.of(value(source)), access)
        return self.loads.setdefault((source, access), side).variable

    def let(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def store(self, tensor: str, node: Node) -> Side:
        access = Access.of(value(node), shape(node), self.frame)
        return Side(tensor, self.names[node], TensorSpec.of(value(node)), access)


class Epilogue:
    """Of a region from `match` or from `reducing`, whose docstring says what tiles, rows and late tiles are."""

    def __init__(self, nodes: Sequence[Node], products: Sequence[Product], inputs: Mapping[Node, str]) -> None:
        batch, m, n, _ = products[0].sizes
        self.tiles, self._rows = Stage((batch, m, n), inputs), Stage((batch, m, 1), inputs)
        self._dtype = value(products[0].node).dtype
        self._folds: dict[tuple[str, str, str], Fold] = {}
        self._waiting: set[Node] = set()
        """The rows and the late tiles."""
        self._picked: dict[tuple[Node, str], str] = {}
        positions = {product.node: index for index, product in enumerate(products)}
        for node in nodes:
            if constant(node) is not None:
                continue  # each stage writes it when it is first read
            if node in positions:
                self._multiply(products[positions[node]], f"product{positions[node]}")
            elif is_fold(node):
                self._reduce(node)
                self._waiting.add(node)
            elif self._waiting.isdisjoint(node.all_input_nodes):
                self._translate(node, self.tiles)
            elif value(node).numel() == batch * m:
                self._translate(node, self._rows)
                self._waiting.add(node)
            else:
                self._waiting.add(node)
        last = self._rows if self._folds else self.tiles
        self.stores = tuple(last.store(f"out{index}", node) for index, node in enumerate(outputs_of(nodes)))

    @property
    def reduced(self) -> Reduced | None:
        if not self._folds:
            return None
        return Reduced(tuple(self._folds.values()), tuple(self._rows.loads.values()), tuple(self._rows.lines))

    def _multiply(self, product: Product, sums: str) -> None:
        expression = _times(product.alpha, sums)
        if product.bias is not None:
            expression += " + " + _times(product.beta, self.tiles.read(product.bias, product.node))
        self.tiles.names[product.node] = self.tiles.let(expression)

    def _translate(self, node: Node, stage: Stage) -> None:
        operands = {source: stage.read(source, node) for source in node.all_input_nodes}
        stage.names[node] = stage.let(pointwise.translate(node, operands, self._dtype))

    def _reduce(self, node: Node) -> None:
        if (reducer := Reducer.of(node)) is None:
            self._rows.names[node] = self._gather(node)
        elif statistic := reducer.results.get(node):
            if reducer.source in self._waiting:
                total = self._sum_exp(reducer.source)
            else:
                total = self._fold("sum" if statistic == "mean" else statistic, self.tiles.names[reducer.source])
            mean = f"tl.div_rn({total}, {float(reducer.frame.cols)})"
            self._rows.names[node] = self._rows.let(mean if statistic == "mean" else total)

    def _fold(self, kind: str, operand: str, given: str = "") -> str:
        fresh = Fold(f"{kind}{len(self._folds)}", kind, operand, given)
        return self._folds.setdefault((kind, operand, given), fresh).name

    def _sum_exp(self, terms: Node) -> str:
        """Σ exp(x - shift) = exp(max - shift) Σ exp(x - max), and the last sum needs nothing from other tiles."""
        found = shifted_exp(terms)
        assert found is not None, "`with_reductions` takes no other reduction of a late tile"
        x, shift = self.tiles.names[found[0]], self._rows.names[found[1]]
        peak = self._fold("max", x)
        return self._rows.let(f"{self._fold('exp', x, peak)} * libdevice.exp({peak} - {shift})")

    def _gather(self, node: Node) -> str:
        """An index out of range gives NaN."""
        source, index = arguments(node)["self"], arguments(node)["index"]
        column = self.tiles.read(index, node, self._rows.frame)
        picked, again = self._pick(source, node, column), self._rows.read(index, node)
        return self._rows.let(f'tl.where(({again} >= 0) & ({again} < N), {picked}, float("nan"))')

    def _pick(self, node: Node, user: Node, column: str) -> str:
        """An operand of `user` in one column. A late tile is computed there alone, from picks of its operands."""
        if node in self._rows.names:
            return self._rows.names[node]
        if node not in self._waiting:
            return self._fold("pick", self.tiles.read(node, user), column)
        if (node, column) not in self._picked:
            operands = {source: self._pick(source, node, column) for source in node.all_input_nodes}
            self._picked[node, column] = self._rows.let(pointwise.translate(node, operands, self._dtype))
        return self._picked[node, column]


def _scalar(node: Node) -> str:
    number, dtype = constant(node), value(node).dtype
    assert number is not None, f"{node} is read before it is computed"
    held_as = pointwise.TRITON_DTYPES[torch.float32 if dtype.is_floating_point else dtype]
    return f"tl.cast({pointwise.literal(number, dtype)}, {held_as})"


def _times(factor: float, variable: str) -> str:
    return variable if factor == 1 else f"{pointwise.literal(factor)} * {variable}"

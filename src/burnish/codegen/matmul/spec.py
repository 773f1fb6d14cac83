"""A matmul region as the templates see it: sizes, operands, and an epilogue in lines of Triton."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from burnish.codegen import pointwise
from burnish.codegen.matmul.frame import Access
from burnish.core.graphs import Product, inputs_of, outputs_of, shape, value
from burnish.core.tensors import ALIGNMENT_BYTES, TensorSpec


@dataclass(frozen=True)
class Matrix:
    """A strided [batch, outer, inner] tensor. For an operand, `inner` is K and `outer` is M or N."""

    tensor: str
    """Its name in the generated `forward`."""
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True

    @property
    def batches(self) -> int:
        """How many different matrices it holds."""
        return self.sizes[0] if self.strides[0] else 1

    @property
    def inner_major(self) -> bool:
        return self.strides[2] == 1 or self.strides[1] != 1

    @property
    def suits_tma(self) -> bool:
        """Whether the tensor copy engine can address it: one unit stride, and the others in steps of 16 bytes."""
        unit, pitch = sorted(self.strides[1:])
        steps = [pitch] + [self.strides[0]] * (self.batches > 1)
        return self.aligned and unit == 1 and all(step * self.dtype.itemsize % ALIGNMENT_BYTES == 0 for step in steps)


@dataclass(frozen=True)
class Side:
    """A tensor that the epilogue loads or stores."""

    tensor: str
    variable: str
    """The epilogue's name for its tile."""
    spec: TensorSpec
    access: Access


@dataclass(frozen=True)
class Matmul:
    """`lefts[i] @ rights[j].T` for every i and j, of which there are one or two pairs, and what follows from them."""

    batch: int
    m: int
    n: int
    k: int
    lefts: tuple[Matrix, ...]
    rights: tuple[Matrix, ...]
    loads: tuple[Side, ...]
    lines: tuple[str, ...]
    """Assignments that lead from `product0`, `product1` and the loads to the stores."""
    stores: tuple[Side, ...]
    inputs: tuple[TensorSpec, ...]
    tf32: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.lefts[0].dtype

    @property
    def products(self) -> int:
        return len(self.lefts) * len(self.rights)

    @property
    def planes(self) -> int:
        """Half-precision pieces an operand: two hold a float32, and one has the mantissa of TF32."""
        return 2 if self.dtype is torch.float32 and not self.tf32 else 1

    @property
    def stored_matrices(self) -> list[Matrix] | None:
        """The outputs, if the tensor copy engine can write them all row by row."""
        matrices = []
        for side in self.stores:
            if (strides := side.access.strides) is None or not side.spec.dtype.is_floating_point:
                return None
            matrices.append(Matrix(side.tensor, (self.batch, self.m, self.n), strides, side.spec.dtype))
        return matrices if all(matrix.suits_tma and matrix.inner_major for matrix in matrices) else None

    def transposed(self) -> "Matmul":
        """The same work with rows and columns exchanged."""
        loads, stores = (
            tuple(replace(side, access=side.access.transposed()) for side in sides)
            for sides in (self.loads, self.stores)
        )
        return replace(self, m=self.n, n=self.m, lefts=self.rights, rights=self.lefts, loads=loads, stores=stores)


def describe(nodes: Sequence[Node], tf32: bool) -> Matmul:
    """The spec of a region that `match.with_epilogue` found."""
    products = [product for product in map(Product.of, nodes) if product]
    batch, m, n, k = products[0].sizes
    frame, dtype = (batch, m, n), value(products[0].node).dtype
    inputs = {node: f"in{index}" for index, node in enumerate(inputs_of(nodes))}
    names: dict[Node, str] = {}
    loads: dict[tuple[Node, Access], Side] = {}
    lines: list[str] = []

    def load(source: Node, user: Node) -> str:
        access = Access.of(value(source), shape(user), frame)
        side = Side(inputs[source], f"x{len(loads)}", TensorSpec.of(value(source)), access)
        return loads.setdefault((source, access), side).variable

    for node in nodes:
        if product := next((product for product in products if product.node is node), None):
            expression = _times(product.alpha, f"product{products.index(product)}")
            if product.bias is not None:
                expression += " + " + _times(product.beta, load(product.bias, node))
        else:
            operands = {source: names.get(source) or load(source, node) for source in node.all_input_nodes}
            expression = pointwise.translate(node, operands, dtype)
        if expression.isidentifier():
            names[node] = expression
        else:
            names[node] = f"v{len(lines)}"
            lines.append(f"{names[node]} = {expression}")

    def operand(node: Node, tensor: torch.Tensor) -> Matrix:
        sizes, strides = (1, *tensor.shape)[-3:], (0, *tensor.stride())[-3:]
        return Matrix(inputs[node], sizes, strides, dtype, aligned=not TensorSpec.of(tensor).misalignment)

    stores = tuple(
        Side(f"out{index}", names[node], TensorSpec.of(value(node)), Access.of(value(node), shape(node), frame))
        for index, node in enumerate(outputs_of(nodes))
    )
    lefts = (operand(products[0].left, value(products[0].left)),)
    rights = tuple(operand(product.right, value(product.right).mT) for product in products)
    specs = tuple(TensorSpec.of(value(node)) for node in inputs)
    return Matmul(batch, m, n, k, lefts, rights, tuple(loads.values()), tuple(lines), stores, specs, tf32)


def _times(factor: float, variable: str) -> str:
    return variable if factor == 1 else f"{pointwise.literal(factor)} * {variable}"

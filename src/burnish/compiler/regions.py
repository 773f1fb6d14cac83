"""A part of a graph as a problem: text that serves as cache key, worker message and plan entry."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.fx import Graph, Node, map_arg

from burnish.codegen.attention.backward.pairs import CANCELS, half_of
from burnish.core import recurrent_ops
from burnish.core.cost import Cost
from burnish.core.fused_attention import FusedAttention
from burnish.core.graphs import Product, arguments, inputs_of, is_reshape, outputs_of, shape, value
from burnish.core.nouns import Problem
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec, dtype_name
from burnish.core.torch_api import count_flops

_HEADER = "import torch\nfrom math import inf, nan\nfrom torch import device\n\n\n"
_MOST_TITLE_OPS = 6
_SILENT_OPS = (torch.ops.prims.convert_element_type.default, operator.getitem)


@dataclass(frozen=True)
class Region:
    """Convex nodes of one graph, in graph order. It describes the graph as it was when first asked."""

    nodes: tuple[Node, ...]
    tf32: Tf32
    bounds: tuple[tuple[Node, int], ...] = ()
    """Inputs that hold indices, each with the size of what it indexes."""
    finite: tuple[Node, ...] = ()
    """Inputs that are never drawn with NaN or infinity."""

    @cached_property
    def inputs(self) -> list[Node]:
        return inputs_of(self.nodes)

    @cached_property
    def outputs(self) -> list[Node]:
        return outputs_of(self.nodes)

    @cached_property
    def problem(self) -> Problem:
        if half := half_of(self.nodes):
            return Region(half.nodes, self.tf32).problem
        inputs, outputs = (tuple(TensorSpec.of(value(n)) for n in nodes) for nodes in (self.inputs, self.outputs))
        flops = {node: count for node in self.nodes if (count := _flops(node))}
        dtype = value(next(iter(flops)).all_input_nodes[0]).dtype if flops else outputs[0].dtype
        cost = Cost(sum(spec.nbytes for spec in inputs + outputs), sum(flops.values()), dtype)
        fused = list(filter(None, map(FusedAttention.of, self.nodes)))  # whose kernels ignore both permissions
        tf32 = self.tf32 if flops and dtype is torch.float32 and not fused else Tf32.NONE
        tf32 &= ~Tf32.CUDNN if all(map(Product.of, flops)) else tf32
        skipped = {source for call in fused for source in _partly_read(call, self.nodes)}
        skipped.update(self.finite)
        if any(node.target is torch.ops.aten.topk.default for node in self.nodes):
            skipped.update(self.inputs)  # cdist's two methods disagree on whether a distance is then infinite or NaN
        recurring = _recurrent_weights(self.nodes)  # from which a NaN would reach every output and hide all else
        finite = self._places(lambda node: node in skipped or node in recurring or _meets_padding(node, self.nodes))
        damped = self._places(lambda node: node in recurring and len(shape(node)) == 2)
        source = as_source(self.inputs, self.nodes, self.outputs, frees=len(flops) > 1 and self._outgrows(cost.nbytes))
        bounds = tuple((self.inputs.index(node), bound) for node, bound in self.bounds)
        return Problem(source, inputs, outputs, tf32, cost, _title(self.nodes, dtype), finite, damped, bounds)

    def _places(self, holds: Callable[[Node], bool]) -> tuple[int, ...]:
        return tuple(index for index, node in enumerate(self.inputs) if holds(node))

    def _outgrows(self, nbytes: int) -> bool:
        """Attention's scores do, and a dozen float64 copies of them would not fit on the card."""
        values = (node.meta["val"] for node in self.nodes)
        return any(isinstance(each, torch.Tensor) and each.nbytes > nbytes for each in values)


def _recurrent_weights(nodes: Sequence[Node]) -> set[Node]:
    return {
        weight for node in nodes if node.target in recurrent_ops.OPS.values() for weight in arguments(node)["weights"]
    }


def _meets_padding(weight: Node, nodes: Sequence[Node]) -> bool:
    """Some of PyTorch's convolutions multiply a weight by the zeros around the input, and others skip them."""
    convolutions = (arguments(node) for node in nodes if node.target is torch.ops.aten.convolution.default)
    return any(each["weight"] is weight and (each["transposed"] or any(each["padding"])) for each in convolutions)


def _partly_read(call: FusedAttention[Node], nodes: Sequence[Node]) -> list[Node]:
    """The source of causal attention's values. Each of PyTorch's kernels multiplies other unseen ones by zero."""
    if call.saved:  # in the backward, that goes for every operand
        return [] if call.diagonal is None else inputs_of(nodes)
    source = call.value
    while source in nodes:
        source = source.all_input_nodes[0]
    return [] if call.diagonal is None else [source]


def _flops(node: Node) -> int:
    """Of a product, a convolution, attention, or a custom op that has told PyTorch's FLOP counter its formula."""
    if call := FusedAttention.of(node):  # that counter refuses grouped heads, and counts what a causal mask hides
        return call.flops
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    return count_flops(node.target, args, kwargs, node.meta["val"])


def as_source(inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node], frees: bool = False) -> str:
    """A module with a function `forward`. Names follow position, so equal regions give equal text.

    With `frees` it deletes each value after its last use, at twice the length.
    """
    graph = Graph()
    copies = {node: graph.placeholder(f"in{index}") for index, node in enumerate(inputs)}
    for index, node in enumerate(nodes):
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node("call_function", node.target, args, kwargs, name=f"v{index}")
    graph.output(tuple(copies[node] for node in outputs))
    lines = graph.python_code("self").src.strip().replace("(self, ", "(", 1).splitlines()
    imports = "import torch._inductor.inductor_prims\n" * any("prims._low_memory" in line for line in lines)
    cancelling = tuple(index for index, node in enumerate(outputs) if node.meta.get(CANCELS))
    header = imports + _HEADER + f"CANCELLING = {cancelling}\n\n\n" * bool(cancelling)
    return header + "".join(_statement(line, frees) for line in lines)


def _statement(line: str, frees: bool) -> str:
    """FX follows a statement with `;  a = b = None` for the values that it was the last to use."""
    statement, _, cleared = line.partition(";  ")
    dropped = cleared.split(" = ")[:-1] if frees else []
    return statement.rstrip() + "\n" + f"    del {', '.join(dropped)}\n" * bool(dropped)


def _title(nodes: Sequence[Node], dtype: torch.dtype) -> str:
    """Such as `fp32 1024x4096x512 mul erf add`, with sizes in the order M, N, K."""
    products, ops = [], []
    for node in nodes:
        if product := Product.of(node):
            batch, *sizes = product.sizes
            products.append("x".join(map(str, sizes if batch == 1 else [batch, *sizes])))
        elif node.target is torch.ops.aten.convolution.default:
            operands = ("x".join(map(str, shape(each))) for each in node.all_input_nodes[:2])
            products.append("conv " + " by ".join(operands))
        elif call := FusedAttention.of(node):
            operands = ("x".join(map(str, shape(each))) for each in (call.query, call.key))
            kind = "causal " * (call.diagonal is not None) + "attention " + "backward " * bool(call.saved)
            products.append(kind + " on ".join(operands))
        elif not is_reshape(node) and node.target not in _SILENT_OPS:
            ops.append(getattr(node.target, "_opname", str(node.target)))
    ops = list(dict.fromkeys(ops))
    return " ".join([dtype_name(dtype), *products, *ops[:_MOST_TITLE_OPS], *["..."] * (len(ops) > _MOST_TITLE_OPS)])

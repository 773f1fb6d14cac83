"""A part of a graph as a problem: text that serves as cache key, worker message and plan entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.fx import Graph, Node, map_arg

from burnish.core.cost import Cost
from burnish.core.graphs import Product, inputs_of, is_reshape, outputs_of, value
from burnish.core.nouns import Problem
from burnish.core.tensors import TensorSpec, dtype_name

_HEADER = "import torch\nfrom math import inf, nan\nfrom torch import device\n\n\n"
_MOST_TITLE_OPS = 6


@dataclass(frozen=True)
class Region:
    """Convex nodes of one graph, in graph order. It describes the graph as it was when first asked."""

    nodes: tuple[Node, ...]
    tf32: bool

    @cached_property
    def inputs(self) -> list[Node]:
        return inputs_of(self.nodes)

    @cached_property
    def outputs(self) -> list[Node]:
        return outputs_of(self.nodes)

    @cached_property
    def problem(self) -> Problem:
        inputs, outputs = (tuple(TensorSpec.of(value(n)) for n in nodes) for nodes in (self.inputs, self.outputs))
        products = [product for product in map(Product.of, self.nodes) if product]
        dtype = value(products[0].node).dtype if products else outputs[0].dtype
        nbytes = sum(spec.nbytes for spec in inputs + outputs)
        cost = Cost(nbytes, sum(product.flops for product in products), dtype)
        source = as_source(self.inputs, self.nodes, self.outputs)
        return Problem(source, inputs, outputs, self.tf32 and dtype is torch.float32, cost, _title(self.nodes, dtype))


def as_source(inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> str:
    """A module with a function `forward`. Names follow position, so equal regions give equal text."""
    graph = Graph()
    copies = {node: graph.placeholder(f"in{index}") for index, node in enumerate(inputs)}
    for index, node in enumerate(nodes):
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node("call_function", node.target, args, kwargs, name=f"v{index}")
    graph.output(tuple(copies[node] for node in outputs))
    lines = graph.python_code("self").src.strip().replace("(self, ", "(", 1).splitlines()
    return _HEADER + "".join(line.partition(";  ")[0].rstrip() + "\n" for line in lines)


def _title(nodes: Sequence[Node], dtype: torch.dtype) -> str:
    """Such as `fp32 1024x4096x512 mul erf add`, with sizes in the order M, N, K."""
    products, ops = [], []
    for node in nodes:
        if product := Product.of(node):
            batch, *sizes = product.sizes
            products.append("x".join(map(str, sizes if batch == 1 else [batch, *sizes])))
        elif not is_reshape(node) and node.target is not torch.ops.prims.convert_element_type.default:
            ops.append(getattr(node.target, "_opname", str(node.target)))
    ops = list(dict.fromkeys(ops))
    return " ".join([dtype_name(dtype), *products, *ops[:_MOST_TITLE_OPS], *["..."] * (len(ops) > _MOST_TITLE_OPS)])

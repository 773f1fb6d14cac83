"""A reference in the making: a graph of its own, put together from nodes of the model's and from small formulas."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from burnish.core import inductor_api, torch_api
from burnish.core.graphs import inputs_of, outputs_of, value
from burnish.core.tensors import TensorSpec


class UnsuitableError(Exception):
    """The model's nodes do not make the reference that was meant."""


class Draft:
    """Its methods take the model's nodes, or those of another draft, and give its own."""

    def __init__(self, inputs: Iterable[Node]) -> None:
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._origins: dict[Node, Node] = {}
        for node in dict.fromkeys(inputs):
            self._copies[node] = placeholder = self._graph.placeholder(f"in{len(self._origins)}")
            placeholder.meta["val"] = value(node)
            self._origins[placeholder] = node

    def copy(self, node: Node) -> Node:
        """With all between it and the inputs."""
        if node.graph is self._graph:
            return node
        if node not in self._copies:
            if node.op != "call_function":
                raise UnsuitableError(f"{node} is not among the inputs")
            self._copies[node] = copy = self._graph.node_copy(node, self.copy)
            copy.meta = {"val": node.meta["val"]}
        return self._copies[node]

    def apply(self, formula: Callable[..., Any], *operands: Node) -> list[Node]:
        """The results of a function of tensors."""
        with torch_api.fake_mode(value(operands[0])):
            fakes = [TensorSpec.of(value(each)).empty(value(each).device) for each in operands]
        traced = inductor_api.trace(formula, fakes)
        given = dict(zip(traced.find_nodes(op="placeholder"), map(self.copy, operands), strict=True))
        return list(torch_api.tree_leaves(self._graph.graph_copy(traced, given)))

    def substitute(self, node: Node, formula: Callable[..., torch.Tensor], *operands: Node) -> None:
        """Let later copies read the formula's result where they would have read `node`."""
        (new,) = self.apply(formula, *operands)
        if not TensorSpec.of(value(node)).describes(value(new)) or value(new).dtype is not value(node).dtype:
            raise UnsuitableError(f"{node} would change its layout")
        self._copies[node] = new

    def finish(self, outputs: Sequence[Node]) -> tuple[tuple[Node, ...], tuple[Node, ...], tuple[Node, ...]]:
        """Its nodes, and then the given inputs and outputs in the order in which a region of those has them."""
        origins = {self.copy(each): each for each in outputs}
        self._graph.output(tuple(origins))
        self._graph.eliminate_dead_code()
        nodes = tuple(node for node in self._graph.nodes if node.op == "call_function")
        if len(read := inputs_of(nodes)) != len(self._origins) or len(made := outputs_of(nodes)) != len(outputs):
            raise UnsuitableError("an input is not read, or an output is not computed")
        return nodes, tuple(self._origins[each] for each in read), tuple(origins[each] for each in made)

"""Algebraic rules. Each offers an equivalent, cheaper form of some nodes, and the judge decides if it is faster."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Graph, Node

from burnish.compiler.regions import Region, as_source
from burnish.compiler.rules.match import Match
from burnish.compiler.rules.merge_products import merge_products
from burnish.compiler.rules.reduce_through_linear import reduce_through_linear
from burnish.compiler.rules.reorder_chain import reorder_chain
from burnish.core import torch_api
from burnish.core.graphs import is_convex, value
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

RULES: tuple[Callable[[Node], Match | None], ...] = (reduce_through_linear, reorder_chain, merge_products)
"""Where two rules' winners overlap, the earlier rule's is used."""


@dataclass(frozen=True)
class Rewrite:
    rule: str
    region: Region
    match: Match

    def candidate(self) -> Candidate:
        inputs, outputs = self.region.inputs, self.region.outputs

        def forward(*tensors: object) -> tuple[object, ...]:
            results = self.match.compute(dict(zip(inputs, tensors, strict=True)))  # type: ignore[arg-type]
            return tuple(results[node] for node in outputs)

        graph = torch_api.trace(forward, [value(node) for node in inputs])
        body = [node for node in graph.nodes if node.op == "call_function"]
        results = torch_api.tree_leaves(graph.output_node().args)
        return Candidate(self.rule, "rewrite", as_source(graph.find_nodes(op="placeholder"), body, results))


def find_rewrites(graph: Graph, tf32: Tf32) -> list[Rewrite]:
    matches = ((rule, match) for rule in RULES for node in graph.nodes if (match := rule(node)))
    return [
        Rewrite(rule.__name__, Region(tuple(sorted(set(match.nodes))), tf32), match)
        for rule, match in matches
        if is_convex(match.nodes)
    ]

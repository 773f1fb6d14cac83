"""Cuts a graph into the regions that a template can compute."""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from burnish.codegen.matmul import match
from burnish.codegen.pointwise import is_pointwise
from burnish.compiler.regions import Region
from burnish.core.graphs import Product, is_random, value

aten = torch.ops.aten
_LONGEST_SOFTMAX = 48  # nodes between attention's two products, with scaling, masking and casts


@dataclass(frozen=True)
class Site:
    """One place in the graph. Its regions overlap, and the first that has a winner is used."""

    regions: tuple[Region, ...]


def partition(graph: Graph, tf32: bool) -> list[Site]:
    """Each product with its epilogue, and alone in case no kernel wins with the epilogue.

    Later products choose first. An op that joins two products' results thus goes to the later one, which can read
    the earlier result from memory.
    """
    products = [product for product in map(Product.of, graph.nodes) if product]
    attention = {node for product in products for node in _attention_from(product)}
    products = [each for each in products if each.node not in attention and value(each.node).dtype in match.DTYPES]
    taken = _random_work(graph)
    sites = []
    for product in reversed(products):
        if product.node in taken or not product.node.users:
            continue
        siblings = [other for other in products if other.left is product.left and other.node not in taken]
        other = match.partner(product, siblings, taken)
        group = [other, product] if other else [product]
        nodes = match.with_epilogue(group, taken)
        taken.update(nodes)
        alone = [Region((each.node,), tf32) for each in group if len(nodes) > 1]
        sites.append(Site((Region(tuple(nodes), tf32), *alone)))
    return sites[::-1]


def _random_work(graph: Graph) -> set[Node]:
    """Random ops and the pointwise work on their results, which no epilogue takes.

    A model's values are checked with eager's random ops, and it is timed with Inductor's. Both must get the same
    regions, and dropout is one op in the first graph and several in the second.
    """
    found: set[Node] = set()
    for node in graph.nodes:
        follows = not found.isdisjoint(node.all_input_nodes) and (node.target is operator.getitem or is_pointwise(node))
        if follows or is_random(node.target):
            found.add(node)
    return found


def _attention_from(product: Product) -> list[Node]:
    """Both products, if a softmax leads from this one to another. Inductor turns those into one fused kernel."""
    seen, frontier, normalized = {product.node}, [product.node], False
    while frontier and len(seen) < _LONGEST_SOFTMAX and value(product.node).dim() == 3:
        for user in frontier.pop(0).users:
            if user.target is aten.bmm.default and normalized:
                return [product.node, user]
            if user not in seen and (is_pointwise(user) or match.is_reduction(user)):
                normalized |= user.target is aten.exp.default
                seen.add(user)
                frontier.append(user)
    return []

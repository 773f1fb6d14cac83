"""Candidates for a projection with its rotary embedding."""

import math
from collections.abc import Sequence

from torch.fx import Graph, Node

from burnish.codegen.matmul import propose as matmul
from burnish.codegen.matmul import space
from burnish.codegen.matmul.spec import Matmul
from burnish.codegen.matmul.tiling import Tiling
from burnish.codegen.rendering import environment
from burnish.codegen.rotary.match import WIDEST_PAIR, match
from burnish.codegen.rotary.spec import describe
from burnish.codegen.template import Choices, Template
from burnish.core.device import Card
from burnish.core.graphs import Product
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

_MOST_OF_A_FORM = 3

_TEMPLATES = environment("burnish.codegen.rotary")


def find(graph: Graph, taken: set[Node]) -> list[Choices]:
    """Each product with its rotation, and alone in case no kernel wins with that."""
    places: list[Choices] = []
    for product in filter(None, map(Product.of, graph.nodes)):
        if product.node not in taken and (found := match(product, taken)) and describe(found, False):
            taken.update(found.nodes)
            places.append([found.nodes, [product.node]])
    return places


def described(nodes: Sequence[Node], tf32: bool = False) -> Matmul:
    """A first choice of `find`."""
    product = Product.of(nodes[0])
    found = product and match(product, {user for node in nodes for user in node.users} - set(nodes))
    spec = found and describe(found, tf32)
    assert spec, "`find` gives only regions that can be described"
    return spec


def tilings(spec: Matmul, card: Card) -> list[Tiling]:
    """Those whose epilogue has both columns of each pair, the best few of each form."""
    most = spec.run if spec.run == 2 * WIDEST_PAIR else math.inf  # two of the widest runs in a tile spill
    forms: dict[str, list[Tiling]] = {}
    for each in space.tilings(spec, card):
        if spec.run <= each.block_n <= most and not each.swap and each.splits == 1:
            forms.setdefault(each.form, []).append(each)
    return [each for found in forms.values() for each in found[:_MOST_OF_A_FORM]]


def render(spec: Matmul, tiling: Tiling, card: Card) -> str:
    return matmul.render(spec, tiling, card) + _TEMPLATES.get_template("exchange.py.j2").render(tiling=tiling)


def candidates(nodes: Sequence[Node], tf32: Tf32, card: Card) -> list[Candidate]:
    if len(nodes) == 1:
        return matmul.candidates(nodes, tf32, card)
    spec = described(nodes, Tf32.PRODUCTS in tf32)
    return [Candidate(f"rotary {each}", "kernel", render(spec, each, card)) for each in tilings(spec, card)]


TEMPLATE = Template(find, candidates)

"""Candidates from the matmul template."""

from collections import Counter
from collections.abc import Sequence

from torch.fx import Graph, Node

from burnish.codegen.matmul import match
from burnish.codegen.matmul.ranker import ranking, shipped
from burnish.codegen.matmul.reducing import with_reductions
from burnish.codegen.matmul.render import render
from burnish.codegen.matmul.space import all_tilings, can_hide_epilogue, handoffs, is_skinny, variants
from burnish.codegen.matmul.spec import Matmul, describe
from burnish.codegen.matmul.tiling import Tiling
from burnish.codegen.reduce import propose as reduction
from burnish.codegen.template import Choices, Template
from burnish.core.device import Card
from burnish.core.graphs import Product
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

LEARNED_PICKS = 5
_LEAST_CANDIDATES, _MOST_CANDIDATES = 4, 8
_REACH = 1.25  # beyond this factor of the best estimate, no tiling has been seen to win
_THIRDS_REACH = 0.97  # two wgmmas a step read the left tile twice, which the estimate leaves out
_MOST_OF_A_FAMILY = 3  # the estimate ranks well within a family of kernels and less well between families


def find(graph: Graph, taken: set[Node]) -> list[Choices]:
    """The places of `match.find`. Where a product's result is only reduced, the region with the reductions goes first.

    That takes nodes from the reduction template, so its regions there join the later choices. If the first choice has
    no winner, all that would have been tried without it is tried.
    """
    places = match.find(graph, taken)
    without = set(taken)
    firsts = [_claim_reductions(choices[0], taken) for choices in places]
    displaced = [nodes for choices in reduction.find(graph, without) for nodes in choices] if any(firsts) else []
    return [
        [first, *choices, *(nodes for nodes in displaced if not set(first).isdisjoint(nodes))] if first else choices
        for first, choices in zip(firsts, places, strict=True)
    ]


def _claim_reductions(plain: Sequence[Node], taken: set[Node]) -> list[Node] | None:
    products = [product for product in map(Product.of, plain) if product]
    _, m, n, k = products[0].sizes
    if is_skinny(m, n) and m < k:  # the result is smaller than the weights, and reducing would rule out the swap
        return None
    nodes = with_reductions(products, taken.difference(plain))
    taken.update(nodes or ())
    return nodes


def candidates(nodes: Sequence[Node], tf32: Tf32, card: Card) -> list[Candidate]:
    """The few tilings that are worth compiling for a region that `find` gave, best guess first."""
    if not any(map(Product.of, nodes)):
        return reduction.candidates(nodes, tf32, card)
    return _shortlist(describe(nodes, Tf32.PRODUCTS in tf32), card)


def candidates_for_fewer_rows(nodes: Sequence[Node], tf32: Tf32, card: Card) -> list[Candidate]:
    """For a region of matrices from `match.find`: kernels that take its rows, or any smaller number, at run time."""
    return _shortlist(describe(nodes, Tf32.PRODUCTS in tf32).with_varying_rows(), card)


def _shortlist(matmul: Matmul, card: Card) -> list[Candidate]:
    """The ranker's picks, and then the estimate's, which hedge against a card or a size that it was not trained on."""
    space, model = all_tilings(matmul, card), shipped()
    learned = list(ranking(matmul, space, card, model))[:LEARNED_PICKS] if model and model.knows(matmul, card) else []
    chosen = dict.fromkeys([*learned, *_by_estimate(matmul, space, card), *handoffs(matmul, card)])
    return [Candidate(str(each), "kernel", render(matmul, each, card)) for each in chosen]


def _by_estimate(matmul: Matmul, space: Sequence[Tiling], card: Card) -> list[Tiling]:
    """The best few of the usual tilings, and after them at most one of each kind of variant."""
    others, expected = variants(matmul, card), ranking(matmul, space, card, None)
    chosen = _best_few({tiling: time for tiling, time in expected.items() if tiling not in others})
    best_of_kind: dict[object, Tiling] = {}
    for tiling, time in expected.items():
        if tiling in others and time < _variant_reach(matmul, tiling, card) * expected[chosen[0]]:
            best_of_kind.setdefault((tiling.pingpong, tiling.in_thirds), tiling)
    return [*chosen, *best_of_kind.values()]


def _variant_reach(matmul: Matmul, tiling: Tiling, card: Card) -> float:
    """Thirds alone gain only by filling the card better. Ping-pong gains only by hiding the epilogue."""
    if not tiling.pingpong:
        return _THIRDS_REACH
    return _REACH if can_hide_epilogue(matmul, tiling, card) else 0


def _best_few(expected: dict[Tiling, float]) -> list[Tiling]:
    families: Counter[object] = Counter()
    chosen: list[Tiling] = []
    ranked, times = list(expected), list(expected.values())
    hopeful = sum(time <= _REACH * times[0] for time in times)
    for tiling in ranked:
        if len(chosen) >= _LEAST_CANDIDATES and tiling not in ranked[:hopeful]:
            break
        family = (tiling.form, tiling.swap, tiling.stream, tiling.splits > 1)
        families[family] += 1
        if families[family] <= _MOST_OF_A_FAMILY:
            chosen.append(tiling)
    return chosen[:_MOST_CANDIDATES]


TEMPLATE = Template(find, candidates)

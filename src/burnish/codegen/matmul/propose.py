"""Candidates from the matmul template."""

from collections import Counter
from collections.abc import Sequence

from torch.fx import Node

from burnish.codegen.matmul.estimate import estimate_us
from burnish.codegen.matmul.match import find
from burnish.codegen.matmul.render import render
from burnish.codegen.matmul.space import tilings
from burnish.codegen.matmul.spec import describe
from burnish.codegen.matmul.tiling import Tiling
from burnish.codegen.template import Template
from burnish.core.device import Card
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

_LEAST_CANDIDATES, _MOST_CANDIDATES = 4, 8
_REACH = 1.25  # beyond this factor of the best estimate, no tiling has been seen to win
_MOST_OF_A_FAMILY = 3  # the estimate ranks well within a family of kernels and less well between families


def candidates(nodes: Sequence[Node], tf32: Tf32, card: Card) -> list[Candidate]:
    """The few tilings that are worth compiling for a matmul region, best guess first."""
    matmul = describe(nodes, Tf32.PRODUCTS in tf32)
    families: Counter[object] = Counter()
    chosen: list[Tiling] = []
    ranked = tilings(matmul, card)
    times = [estimate_us(tiling.oriented(matmul), tiling, card) for tiling in ranked]
    hopeful = sum(time <= _REACH * times[0] for time in times)
    for tiling in ranked:
        if len(chosen) >= _LEAST_CANDIDATES and tiling not in ranked[:hopeful]:
            break
        family = (tiling.form, tiling.swap, tiling.stream, tiling.splits > 1)
        families[family] += 1
        if families[family] <= _MOST_OF_A_FAMILY:
            chosen.append(tiling)
    return [Candidate(str(tiling), "kernel", render(matmul, tiling, card)) for tiling in chosen[:_MOST_CANDIDATES]]


TEMPLATE = Template(find, candidates)

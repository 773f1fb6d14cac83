"""Which trial to build on next, and how. A strategy is a file with a function `choose`, over any proposer."""

from burnish.explore.moves import Strategy
from burnish.explore.strategies import beam, elites, islands, sampling, staged, tree

STRATEGIES: dict[str, Strategy] = {
    "beam": beam.choose,
    "tree": tree.choose,
    "islands": islands.choose,
    "map-elites": elites.choose,
    "staged": staged.choose,
    "random": sampling.choose,
}

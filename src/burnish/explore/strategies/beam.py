"""In each round, the few fastest candidates of all earlier rounds are edited, the fastest most often."""

from collections.abc import Sequence
from random import Random

from burnish.explore.moves import Request
from burnish.explore.strategies.common import fastest, repair
from burnish.store.journal import Trial

_RANKS = (0, 1, 0, 2)  # of the parent, for each trial of a round


def choose(trials: Sequence[Trial], random: Random) -> Request:
    if mending := repair(trials):
        return mending
    place = len(trials) % len(_RANKS)
    beam = fastest(trials[: len(trials) - place], max(_RANKS) + 1)
    if not beam and place < 2:  # so that the first beam does not come from one attempt
        return Request("fresh")
    beam = beam or fastest(trials, max(_RANKS) + 1)
    return Request("edit", (beam[_RANKS[place] % len(beam)],)) if beam else Request("fresh")

"""A tree in which small edits alternate with rewrites. The node to expand has the highest upper confidence bound."""

import math
from collections import Counter
from collections.abc import Sequence
from random import Random

from burnish.explore.moves import Request
from burnish.explore.strategies.common import fastest, repair
from burnish.store.journal import Trial

_EDITS_PER_REWRITE = 2
_EXPLORATION = 0.15  # in shares of the best speedup


def choose(trials: Sequence[Trial], random: Random) -> Request:
    if mending := repair(trials):
        return mending
    if not (best := fastest(trials)):
        return Request("fresh")
    children = Counter(trial.parent for trial in trials)

    def bound(trial: Trial) -> float:
        doubt = math.sqrt(math.log(len(trials) + 1) / (1 + children[trial.number]))
        return trial.score / best[0].score + _EXPLORATION * doubt

    node = max((trial for trial in trials if trial.score), key=bound)
    steps = sum(trial.move in ("edit", "rewrite") for trial in trials)
    return Request("rewrite" if steps % (_EDITS_PER_REWRITE + 1) == _EDITS_PER_REWRITE else "edit", (node,))

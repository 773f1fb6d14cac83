"""MAP-Elites: the fastest candidate of each kind breeds, so that slow but different ones are not lost.

The guidance in the prompt evolves too. That which most often led to a new elite is used most, and is revised.
"""

from collections import Counter
from collections.abc import Sequence
from random import Random

from burnish.explore.moves import Request
from burnish.explore.strategies.common import fastest, repair
from burnish.store.journal import Trial

FIRST_GUIDANCE = (
    "Move fewer bytes: fuse passes over memory, and keep intermediate results on chip.",
    "Do less arithmetic: look for an identity that removes or shrinks the largest operation.",
    "Use the whole device: divide the work so that no processor idles and loads overlap arithmetic.",
)
_REVISION = 5  # trials between two revisions of the guidance
_EXPLORING = 0.25


def choose(trials: Sequence[Trial], random: Random) -> Request:
    if mending := repair(trials):
        return mending
    archive: dict[str, Trial] = {}
    uses, successes = Counter(dict.fromkeys(FIRST_GUIDANCE, 0)), Counter[str]()
    for trial in trials:
        is_elite = trial.score > (archive[trial.traits].score if trial.traits in archive else 0)
        if is_elite:
            archive[trial.traits] = trial
        if trial.guidance:
            uses[trial.guidance] += 1
            successes[trial.guidance] += is_elite
    guidance = max(uses, key=lambda text: random.betavariate(1 + successes[text], 1 + uses[text] - successes[text]))
    revise = len(trials) % _REVISION == _REVISION - 1
    if not archive:
        return Request("fresh", (), "", guidance, revise)
    elites = fastest(archive.values(), len(archive))
    parent = random.choices(elites, [1 / rank for rank in range(1, len(elites) + 1)])[0]
    return Request("rewrite" if random.random() < _EXPLORING else "edit", (parent,), parent.traits, guidance, revise)

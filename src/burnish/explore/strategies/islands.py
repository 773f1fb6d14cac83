"""Populations that evolve apart and take turns. Now and then each gets the best of its neighbour in a ring."""

from collections.abc import Sequence
from random import Random

from burnish.explore.moves import Request
from burnish.explore.strategies.common import fastest, repair
from burnish.store.journal import Trial

ISLANDS = 3
MIGRATION = 4 * ISLANDS
"""Trials between two migrations."""

_POPULATION = 3
_CROSSING = 0.3


def choose(trials: Sequence[Trial], random: Random) -> Request:
    island, neighbour = (f"island {(len(trials) + step) % ISLANDS}" for step in (0, -1))
    natives = [trial for trial in trials if trial.niche == island]
    if mending := repair(natives):
        return mending
    before_migration = trials[: len(trials) - len(trials) % MIGRATION]
    migrants = fastest(trial for trial in before_migration if trial.niche == neighbour)
    founders = fastest(trial for trial in trials if trial.move == "given")
    population = fastest([*natives, *migrants, *founders], _POPULATION)
    if not population:
        return Request("fresh", niche=island)
    if len(population) > 1 and random.random() < _CROSSING:
        return Request("cross", tuple(fastest(random.sample(population, 2), 2)), island)
    return Request("edit", tuple(fastest(random.choices(population, k=2))), island)

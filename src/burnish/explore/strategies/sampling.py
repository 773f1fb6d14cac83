"""Independent attempts, none built on another. The yardstick for the other strategies."""

from collections.abc import Sequence
from random import Random

from burnish.explore.moves import Request
from burnish.store.journal import Trial


def choose(trials: Sequence[Trial], random: Random) -> Request:
    return Request("fresh")

"""The best candidate goes through stages, from its algorithm to its details. A stage lasts while it gains."""

from collections.abc import Sequence
from random import Random

from burnish.explore.moves import Move, Request
from burnish.explore.strategies.common import fastest, repair
from burnish.store.journal import Trial

STAGES: dict[str, tuple[Move, str]] = {
    "algorithm": ("rewrite", "Remove or reorder work by algebra. Leave the details for later."),
    "fusion": ("edit", "Merge passes over memory, so that no intermediate result is written and read again."),
    "memory": ("edit", "Make loads and stores wide and contiguous, and reuse what is on chip."),
    "tiling": ("edit", "Choose block sizes and the division of work, and declare them as settings."),
    "hardware": ("edit", "Use what this device offers: its matrix units, asynchronous copies and pipelining."),
    "open": ("edit", "Try whatever the earlier stages have missed."),
}
_PATIENCE = 2  # trials without a gain, after which a stage ends


def choose(trials: Sequence[Trial], random: Random) -> Request:
    if mending := repair(trials):
        return mending
    if not (best := fastest(trials)):
        return Request("fresh")
    ended, misses, record = 0, 0, 0.0
    for trial in trials:
        if trial.niche in STAGES:
            misses = 0 if trial.score > record else misses + (trial.move != "repair")
            if misses == _PATIENCE:
                ended, misses = ended + 1, 0
        record = max(record, trial.score)
    stage = list(STAGES)[ended % len(STAGES)]
    move, guidance = STAGES[stage]
    return Request(move, tuple(best), stage, guidance)

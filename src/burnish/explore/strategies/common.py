"""What several strategies do."""

import heapq
from collections.abc import Iterable, Sequence

from burnish.explore.moves import Request
from burnish.store.journal import Trial

_MOST_REPAIRS = 2  # in a row; a candidate that is still wrong after them is given up


def fastest(trials: Iterable[Trial], count: int = 1) -> list[Trial]:
    """Of those that are right."""
    return heapq.nlargest(count, (trial for trial in trials if trial.score), key=lambda trial: trial.score)


def repair(trials: Sequence[Trial]) -> Request | None:
    """A request to mend the last trial, if it has a fault that its author can be told."""
    if not trials or trials[-1].status not in ("rejected", "refused") or not (trials[-1].source or trials[-1].answer):
        return None
    if len(trials) >= _MOST_REPAIRS and all(trial.move == "repair" for trial in trials[-_MOST_REPAIRS:]):
        return None
    return Request("repair", (trials[-1],), trials[-1].niche, trials[-1].guidance)

"""`burnish optimize --llm`: spends a language model on the regions that are furthest above their floor."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from burnish.core.errors import BurnishError
from burnish.core.progress import Progress
from burnish.explore.chat import DeniedError
from burnish.explore.languages import Assembler
from burnish.explore.moves import Budget
from burnish.explore.regions import HotRegion, RegionSubject
from burnish.explore.searching import INTERRUPTED, Method, Result, search
from burnish.explore.subjects import read_candidate
from burnish.referee.options import Options

_MOST_REGIONS = 3
_STEP_TIMEOUT_S = 120


def search_regions(regions: Sequence[HotRegion], device: torch.device, method: Method, progress: Progress) -> list[str]:
    """Keeps the winners, and returns a note on each region. One that cannot be searched costs its gain and no more."""
    chosen = choose(regions, method.budget)
    notes = [] if chosen else ["The language model was not asked: there is no budget, or no region with headroom."]
    for region, budget in chosen:
        progress(f"searching {region.name}, {region.problem.title}")
        about = f"The language model's search of {region.problem.title}"
        try:
            subject = RegionSubject(region.name, device, Options(timeout=_STEP_TIMEOUT_S))
            languages = [each for each in method.languages if each != "schedule" or Assembler(subject).schedules]
            budget = replace(budget, trials=budget.trials + len(subject.starts))
            result = search(subject, replace(method, budget=budget, languages=languages or method.languages), progress)
        except DeniedError:
            raise
        except BurnishError as error:
            notes.append(f"{about} failed: {error}")
            continue
        notes.append(f"{about} took {result.trials} trial(s): {_conclude(subject, result)}.")
        if result.stopped == INTERRUPTED:
            break
    return notes


def choose(regions: Sequence[HotRegion], budget: Budget) -> list[tuple[HotRegion, Budget]]:
    """Each with its share. Shares are equal, since those by measured headroom would differ when a run resumes."""
    open_regions = sorted((each for each in regions if not each.vendor_call), key=lambda each: -each.headroom_ms)
    chosen = [each for each in open_regions if each.headroom_ms][: int(min(_MOST_REGIONS, budget.trials))]

    def trials(rank: int) -> float:
        return budget.trials if math.isinf(budget.trials) else math.ceil((budget.trials - rank) / len(chosen))

    return [
        (region, Budget(budget.seconds / len(chosen), trials(rank), budget.tokens / len(chosen)))
        for rank, region in enumerate(chosen)
    ]


def _conclude(subject: RegionSubject, result: Result) -> str:
    winner = read_candidate(Path(result.best["source"])) if result.best and result.status == "improved" else None
    if winner is None or winner in subject.starts:
        return f"nothing beat the best code so far, and {result.stopped}"
    return subject.keep(winner) or f"its winner has {result.speedup:.2f}x over Inductor, and was kept"

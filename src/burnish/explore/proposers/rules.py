"""Candidates that need no model: Burnish's rewrites and templates, `torch.compile`, and other values for settings."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from random import Random

from burnish.core.errors import summarize
from burnish.core.progress import Progress
from burnish.explore.history import History, fenced
from burnish.explore.languages import Assembler
from burnish.explore.moves import Budget, ExhaustedError, Proposal, Request
from burnish.explore.schedules import as_json
from burnish.explore.settings import Space, Values
from burnish.explore.subjects import FUNCTION
from burnish.store.journal import Trial

_MOST_SCHEDULES = 32
_COMPILED = ("default", "max-autotune-no-cudagraphs")


class Rules:
    """It has a list of sources, each perhaps with settings. What a move asks for comes first, then whatever is left."""

    def __init__(self, assembler: Assembler, progress: Progress) -> None:
        self._assembler, self._progress = assembler, progress

    def __call__(self, request: Request, history: History, left: Budget, random: Random) -> Proposal:
        for proposal in self._offers(request, history, random):
            if not history.find(proposal.source):
                return proposal
        raise ExhaustedError("every rule and setting was tried; --llm adds a language model")

    def _offers(self, request: Request, history: History, random: Random) -> Iterator[Proposal]:
        parents = [parent for parent in request.parents if parent.settings]
        if parents and request.move in ("edit", "repair", "cross"):
            space = Space.of(history.source(parents[0]))
            if len(parents) == 2 and parents[0].family == parents[1].family:
                mixed = {name: random.choice(parents).settings[name] for name in space.values}
                yield _variant(parents[0], space, mixed)
            random.shuffle(near := list(space.neighbours()))
            yield from (_variant(parents[0], space, values) for values in near)
        yield from self._sources
        roots = list({trial.family: trial for trial in reversed(history.trials) if trial.settings}.values())
        random.shuffle(roots)
        for root in sorted(roots, key=lambda trial: not trial.score):
            space = Space.of(history.source(root))
            # These are not made from the request's parent, so they state no change that could pass for a lesson.
            yield from (replace(_variant(root, space, values), idea="") for values in space.shuffled(random))

    @cached_property
    def _sources(self) -> list[Proposal]:
        subject, found = self._assembler.subject, []
        try:
            for proposal in self._from_graph():
                found.append(proposal)
        except Exception as error:  # a rule that fails costs its own gain and no more
            self._progress(f"some rules could not be applied: {summarize(error)}")
        if self._assembler.traced is None:
            self._progress(f"no rewrite or template applies: {self._assembler.obstacle}")
        call = f"return {FUNCTION}({'self, ' * subject.takes_self}*inputs)"
        compiled = subject.solution(subject.plain + _compiling(_COMPILED), call)
        return [*found, Proposal(compiled, "pytorch", "compile the reference with torch.compile")]

    def _from_graph(self) -> Iterator[Proposal]:
        assembler = self._assembler
        if (traced := assembler.traced) is None:
            return
        is_eager = assembler.subject.conditions["baseline"] == "eager"
        modes = ("eager", *_COMPILED) if is_eager else (_COMPILED[0], "eager", *_COMPILED[1:])
        for idea, function in traced.rewrites():
            yield Proposal(assembler.subject.solution(function + _compiling(modes), traced.body), "pytorch", idea)
        if assembler.subject.card.has_tensor_cores and (schedules := assembler.schedules):
            for tiling in schedules.known[:_MOST_SCHEDULES]:
                proposal = assembler.from_reply(fenced(as_json(tiling), "json"))
                if proposal.source:
                    yield replace(proposal, idea=f"use the {schedules.template} template as {tiling}")


def _variant(trial: Trial, space: Space, values: Values) -> Proposal:
    return Proposal(space.with_values(values), trial.language, f"change {space.change_to(values)}")


def _compiling(modes: tuple[str, ...]) -> str:
    return f"""

import torch

MODE = {modes[0]!r}  # tune: {", ".join(map(repr, sorted(modes, key=lambda mode: mode != "eager")))}
if MODE != "eager":
    {FUNCTION} = torch.compile({FUNCTION}, mode=MODE, dynamic=False)
"""

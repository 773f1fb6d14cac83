"""The steps of judging a problem's candidates, as a worker process runs them.

Each takes all that it needs as arguments, so after a crash the next step works in a new process. What is costly to
make is kept until `clear`.
"""

import functools
import statistics
from collections.abc import Sequence

import torch

from burnish.core import inductor_api
from burnish.core.nouns import Candidate, Forward, Problem, Verdict
from burnish.judge import checks
from burnish.judge.inputs import draw_for
from burnish.judge.settings import permitting
from burnish.judge.timing import LEAST_ROUNDS, Timer, speedup

PROTOCOL = 1
"""Of the optimizer's checks and timing. Verdicts of different protocols are never compared."""

_RACE_S = 0.15
_SCREEN_S, _LEAST_SCREEN_ROUNDS = 0.02, 5  # for each side


def _select(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


class _Bench:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        _select(device)
        self.problem, self.device = problem, device
        self._forwards: dict[Candidate | None, Forward] = {}

    def forward(self, candidate: Candidate | None) -> Forward:
        """A candidate as it would run in a model, or Inductor's code for the reference."""
        if candidate not in self._forwards:
            function = (candidate or self.problem).load()
            if candidate is None or candidate.kind == "rewrite":
                function = inductor_api.compile_function(
                    function, [spec.empty(self.device) for spec in self.problem.inputs]
                )
            self._forwards[candidate] = function
        return self._forwards[candidate]

    @functools.cached_property
    def inputs(self) -> list[torch.Tensor]:
        return draw_for(self.problem, "normal", self.device)

    @functools.cached_property
    def trial(self) -> checks.Trial:
        return checks.Trial(self.problem, self.inputs)

    def forget_tensors(self) -> None:
        for name in ("inputs", "trial"):
            vars(self).pop(name, None)

    def race(self, candidates: Sequence[Candidate | None], seconds: float, least_rounds: int) -> list[list[float]]:
        calls = {
            str(index): functools.partial(self.forward(each), *self.inputs) for index, each in enumerate(candidates)
        }
        return list(Timer(self.device).race(calls, seconds, with_host=False, least_rounds=least_rounds).values())


_bench = functools.lru_cache(maxsize=1)(_Bench)


def warm_up(device: torch.device) -> None:
    """Pay for imports, the CUDA context and Inductor's first compilation before any clock runs."""
    _select(device)
    checks.warm_up(device)
    matrix = torch.ones(16, 16, device=device)
    inductor_api.compile_function(lambda x: ((x @ x).relu(),), [matrix])(matrix)


def prepare(problem: Problem, device: torch.device, candidate: Candidate | None) -> None:
    """Compile, which needs no turn on the device."""
    with permitting(problem.tf32):
        _bench(problem, device).forward(candidate)
    torch.cuda.empty_cache()


def check(problem: Problem, device: torch.device, candidate: Candidate) -> Verdict:
    """On one input: enough to know that timing the candidate is safe and means something."""
    bench = _bench(problem, device)
    with permitting(problem.tf32):
        found = bench.trial.check(bench.forward(candidate), exact_layout=candidate.kind == "kernel")
    return Verdict(found.fault is None, found.fault or "", found.error, found.eager_error)


def screen(problem: Problem, device: torch.device, candidates: Sequence[Candidate | None]) -> list[float]:
    """Median milliseconds of each, to rank them by. None stands for the baseline."""
    with permitting(problem.tf32):
        rounds = _bench(problem, device).race(candidates, _SCREEN_S * len(candidates), _LEAST_SCREEN_ROUNDS)
    return list(map(statistics.median, rounds))


def decide(problem: Problem, device: torch.device, candidate: Candidate) -> Verdict:
    """Check on every distribution, and time against the baseline afresh: the best of many was partly the luckiest."""
    bench = _bench(problem, device)
    with permitting(problem.tf32):
        bench.forget_tensors()  # which would double the memory that a trial takes
        found = checks.check_on_drawn_inputs(problem, candidate, bench.forward(candidate), device)
        if found.fault:
            return Verdict(False, found.fault, found.error, found.eager_error)
        theirs, ours = bench.race([None, candidate], _RACE_S, LEAST_ROUNDS)
    return Verdict(True, "", found.error, found.eager_error, statistics.median(ours), speedup(theirs, ours))


def clear() -> None:
    _bench.cache_clear()
    torch.cuda.empty_cache()

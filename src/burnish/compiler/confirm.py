"""The last word: the whole model, checked and timed against the baselines on the user's inputs."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from burnish.compiler.admission import VETOED, Quality, approves
from burnish.compiler.dropin import dropin
from burnish.compiler.kernel_ops import recording_calls
from burnish.compiler.permissions import Permissions
from burnish.compiler.planning import Entry, Planner
from burnish.compiler.variants import Variant
from burnish.core.inductor_api import timing_within
from burnish.core.nouns import Plan, Speedup
from burnish.core.progress import Progress
from burnish.core.task import Model
from burnish.judge.lease import Lease
from burnish.judge.model_checks import check_models
from burnish.judge.timing import LEAST_GAIN, is_gain, is_noisy, keep_busy, speedup
from burnish.judge.tolerance import Comparison
from burnish.judge.workload import Workload

_RACE_S = (0.5, 2.0, 4.0)
_MOST_ATTEMPTS = 3
_TOO_MUCH_TO_COPY = "not tried, since copying its inputs and outputs would take longer than all its launches"
_CLEARLY = 1.1  # a smaller lead on the example says nothing about other calls


@dataclass(eq=False)
class Side:
    """A variant, and what is known about it."""

    variant: Variant
    twin: Variant
    """The variant whose values are checked: another one if the model draws random numbers."""
    fault: str | None = None
    comparison: Comparison | None = None
    times: list[float] = field(default_factory=list)

    @property
    def ms(self) -> float:
        return statistics.median(self.times)


class Contest:
    """`baseline` and `winner` are confirmed at every moment, so an interrupt leaves the best result so far."""

    def __init__(
        self,
        workload: Workload,
        lease: Lease,
        progress: Progress,
        quality: Quality | None,
        variant: Callable[..., Variant] = Variant,
    ) -> None:
        self._variant = variant
        self._workload, self._lease, self._progress, self._quality = workload, lease, progress, quality
        self._permissions = Permissions()
        self._approved: set[Side] = set()
        eager = Variant(workload.model, None)
        self.baseline = Side(eager, eager)
        self.baselines = [self.baseline]
        self.challengers: list[Side] = []
        self.winner: Side | None = None
        self.speedup: Speedup | None = None
        self.caveat: str | None = None
        self.kernel_share = 0.0

    def prepare_baselines(self, obstacle: str | None, max_autotune: bool, permissions: Permissions) -> None:
        """With an obstacle to compiling, only eager runs, and the report shows why.

        A lossy precision is a permission and no duty, so the strict baselines compete too.
        """
        self._permissions = permissions
        self.baseline.variant.warm_up(self._workload, self._lease)
        if permissions.is_lossy:
            variant = Variant(self._workload.model, None, permissions=permissions)
            self.baselines.append(Side(variant, variant, variant.warm_up(self._workload, self._lease)))
        if obstacle:
            variant = Variant(self._workload.model, Plan())
            self.baselines.append(Side(variant, variant, f"not tried, since {obstacle}"))
            return
        for each in [Permissions(freeze=permissions.freeze)] * permissions.is_lossy + [permissions]:
            self.baselines += self._compile(Plan(), each)
        if max_autotune:
            with timing_within(partial(self._lease.hold, brief=True), self._lease.paused):
                self.baselines += self._compile(Plan(), permissions, max_autotune)

    @property
    def may_compile(self) -> bool:
        """Whether Inductor can be trusted with other calls: its code was right, and not clearly slower than eager."""
        result = self.winner or self.baseline
        precision = result.variant.permissions.precision
        return any(
            result.variant.plan is not None or speedup(side.times, result.times).low < _CLEARLY
            for side in self.baselines
            if side.variant.plan is not None and side.variant.permissions.precision == precision
            if side.times and not side.fault
        )

    def confirm(self, planner: Planner) -> None:
        """Try the plan. If it fails or does not win, drop its more doubtful half and try again."""
        for _ in range(_MOST_ATTEMPTS):
            loss = self.attempt(plan := planner.plan)
            if loss is None or not self.challengers:
                return
            used = [entry for key, entry in planner.entries.items() if key in plan.winners]
            for entry in _doubtful_half(used, wrong=all(side.fault for side in self.challengers)):
                entry.dropped = loss
            for side in self.challengers:
                side.variant.release()
            if not planner.plan.winners:
                return
        for key in planner.plan.winners:
            planner.entries[key].dropped = loss or ""

    def attempt(self, plan: Plan) -> str | None:
        """Check and time all sides. Returns why the plan lost, if it did."""
        self.challengers = self._compile(plan, self._permissions) if plan.winners else []
        self._progress("checking and timing the whole model")
        with self._lease.hold():
            return self._decide()

    def release_losers(self) -> None:
        kept = (self.winner or self.baseline).variant
        losers = {each for side in self.baselines + self.challengers for each in (side.variant, side.twin)} - {kept}
        for variant in losers:
            variant.release()
        if any(variant.cuda_graphs for variant in losers):
            gc.collect()  # or their graphs might go while the user records one, which would break it

    def _compile(self, plan: Plan, permissions: Permissions, max_autotune: bool = False) -> list[Side]:
        sides: list[Side] = []
        make = partial(self._variant, self._workload.model, plan, max_autotune=max_autotune, permissions=permissions)
        twin = make(eager_random=True) if self._workload.is_random else None
        twin_fault = twin.warm_up(self._workload, self._lease) if twin else None
        for cuda_graphs in (False, True):
            if cuda_graphs and not sides[0].variant.can_replay(self._workload):
                break
            variant = make(cuda_graphs)
            if sides and not sides[0].fault and not sides[0].variant.could_gain_by_replay:
                return [*sides, Side(variant, variant, _TOO_MUCH_TO_COPY)]
            self._progress(f"compiling {variant.name}")
            fault = twin_fault or (sides[0].fault if sides else None) or variant.warm_up(self._workload, self._lease)
            sides.append(Side(variant, twin or variant, fault))
        return sides

    def _model(self, variant: Variant) -> Model:
        return dropin(self._workload.model, variant.forward)

    def _decide(self) -> str | None:
        """Returns why the challengers lost, if they did."""
        everyone = self.baselines + self.challengers
        unchecked = [side for side in everyone[1:] if not side.fault and not side.comparison]
        for permissions in dict.fromkeys(side.variant.permissions for side in unchecked):
            self._check([side for side in unchecked if side.variant.permissions == permissions], permissions)
        inexact = [side for side in self.baselines if side.fault and side.comparison and side.comparison.error]
        self._race([side for side in everyone if not side.fault], inexact)
        self._ask_for_approval(self.baselines)
        self._ask_for_approval(self.challengers)

        baselines = [side for side in self.baselines if not side.fault]
        self.baseline = min(baselines, key=lambda side: side.ms)
        best = min((side for side in self.challengers if not side.fault), key=lambda side: side.ms, default=None)
        if best and self._workload.train and not (plain := self.challengers[0]).fault:
            best = best if is_gain(speedup(plain.times, best.times)) else plain  # a recording keeps its memory
        if best is None:
            return f"the whole model failed with it: {self.challengers[0].fault}" if self.challengers else None
        found = speedup(self.baseline.times, best.times)
        if not all(is_gain(speedup(side.times, best.times)) for side in baselines):
            return f"the whole model ran at {found.ratio:.2f}x ({found.low:.2f} to {found.high:.2f}), no clear gain"
        self.kernel_share = self._measure_kernel_share()
        self.winner, self.speedup = best, found
        return None

    def _check(self, sides: Sequence[Side], permissions: Permissions) -> None:
        """Against eager with the same permissions."""
        eager = self._model(Variant(self._workload.model, None, permissions=permissions))
        models = {side.variant.name: self._model(side.twin) for side in sides}
        checked = check_models(self._workload, models, eager, frozen=permissions.freeze)
        self.caveat = checked.caveat
        for side in sides:
            side.comparison = checked.comparisons[side.variant.name]
            side.fault = side.comparison.fault

    def _ask_for_approval(self, sides: Sequence[Side]) -> None:
        """From the fastest on, until the user's check passes one. The plain model needs no approval."""
        for side in sorted((side for side in sides if not side.fault), key=lambda side: side.ms):
            is_settled = side is self.baselines[0] or side in self._approved
            if is_settled or approves(self._quality, self._workload, self._model(side.variant)):
                self._approved.add(side)
                return
            side.fault = VETOED

    def _race(self, sides: Sequence[Side], for_the_record: Sequence[Side]) -> None:
        """A few disturbed rounds can hide a clear gain. So while noise leaves the answer open, rounds are added."""
        timed = [*sides, *for_the_record]
        for side in timed:
            side.times = []
        for seconds in _RACE_S:
            times = self._workload.race({side.variant.name: self._model(side.variant) for side in timed}, seconds)
            for side in timed:
                side.times += times[side.variant.name]
            best = min((side for side in sides if side in self.challengers), key=lambda side: side.ms, default=None)
            gains = [speedup(side.times, best.times) for side in sides if best and side not in self.challengers]
            if not any(is_noisy(gain) and gain.low <= LEAST_GAIN < gain.high for gain in gains):
                return

    def _measure_kernel_share(self) -> float:
        """Of the GPU's time in one call. The GPU waits until all is launched, so that gaps count for neither side."""
        if self._workload.device.type != "cuda":
            return 0.0
        model, lead_s = self._model(self.challengers[0].variant), 0.0
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(2):
            self._workload.reset()
            launching = time.perf_counter()
            keep_busy(lead_s)
            with recording_calls(timed=True) as spans:
                start.record()
                self._workload.run(model)
                end.record()
            lead_s = 2 * (time.perf_counter() - launching)
            end.synchronize()
        return float(sum(before.elapsed_time(after) for before, after in spans) / start.elapsed_time(end))


def _doubtful_half(entries: Sequence[Entry], wrong: bool) -> Sequence[Entry]:
    """After a fault, those with the most error beside eager's. After a loss, those that saved the least."""

    def excess_error(entry: Entry) -> float:
        assert entry.outcome.winner
        verdict = entry.outcome.verdicts[entry.outcome.winner.name]
        return (verdict.error or 0) / (verdict.eager_error or 1e-30)

    ranked = (
        sorted(entries, key=excess_error, reverse=True) if wrong else sorted(entries, key=lambda each: each.saved_ms)
    )
    return ranked[: (len(ranked) + 1) // 2]

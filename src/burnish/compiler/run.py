"""The stages of an optimization in order, and what is left standing if one of them fails or is interrupted."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager

from burnish.codegen.build import preload
from burnish.compiler.admission import Quality, admit
from burnish.compiler.audit import audit
from burnish.compiler.capture import Capture, capture
from burnish.compiler.confirm import Contest
from burnish.compiler.identity import leaves_of, outline_of, signature_of
from burnish.compiler.permissions import Permissions
from burnish.compiler.planning import Entry, Planner
from burnish.compiler.recipe import Machine, Recipe
from burnish.compiler.summary import RegionSummary, SideSummary, Summary
from burnish.compiler.variants import Variant
from burnish.core import torch_api
from burnish.core.errors import BurnishError, summarize
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.core.progress import Progress
from burnish.core.tensors import TensorSpec, is_static
from burnish.judge.lease import Lease
from burnish.judge.settings import tf32_permissions
from burnish.judge.workload import Workload
from burnish.search.tuner import Tuner, software_versions

_MOST_AUDITS = 4


class Run:
    def __init__(self, workload: Workload, budget: float, progress: Progress, quality: Quality | None) -> None:
        self.lease = Lease(workload.device)
        self.contest = Contest(workload, self.lease, progress, quality)
        self._workload, self._progress, self._quality = workload, progress, quality
        self._permissions = Permissions()
        self._tuner = Tuner(self.lease, budget)
        self._tf32 = tf32_permissions(workload.device)
        self._capture = Capture()
        self._planner = Planner([], self._tuner, self._tf32, progress)
        self._notes: list[str] = []
        self._seconds: dict[str, float] = {}
        self._started = time.monotonic()
        self.interrupted = False

    @property
    def spent_s(self) -> float:
        """Of the budget."""
        return self._tuner.spent_s

    def count_in(self, lease: Lease, started: float) -> None:
        """Let the report's clocks include what was done for this run before it was made."""
        self.lease.held_s, self.lease.waited_s, self._started = lease.held_s, lease.waited_s, started

    def admit(self, asked: Permissions) -> None:
        self._permissions, refusal = admit(self._workload, asked, self._quality)
        self._notes += [refusal] if refusal else []
        with self._permissions.settings():
            self._tf32 = tf32_permissions(self._workload.device)

    def go(self, max_autotune: bool) -> None:
        try:
            with closing(self._tuner):
                with self._stage("capture"):
                    self._start_planning()
                with self._stage("baselines"):
                    self.contest.prepare_baselines(self._capture.obstacle, max_autotune, self._permissions)
                with self._stage("tuning"):
                    self._tune()
                with self._stage("audit"):
                    self._audit()
            with self._stage("confirmation"):
                self.contest.confirm(self._planner)
                if self.contest.winner:
                    self._planner.drop_unplaced()
        except KeyboardInterrupt:
            self.interrupted = True
            self._notes.append("Interrupted. This is the best result that had been confirmed.")
        finally:
            self.contest.release_losers()

    @contextmanager
    def tuned(self) -> Iterator[tuple[Planner, Tuner, Tf32]]:
        """Only capture and tune, for a caller that looks at the regions. Inside, the tuner still takes tasks."""
        with closing(self._tuner):
            self._start_planning()
            self._planner.run()
            yield self._planner, self._tuner, self._tf32

    def _start_planning(self) -> None:
        self._progress("capturing the model")
        self._capture = capture(self._workload, self.lease, self._permissions)
        self._planner = Planner(self._capture.graphs, self._tuner, self._tf32, self._progress)
        self._planner.start()

    def _tune(self) -> None:
        try:
            self._find_winners()
        except KeyboardInterrupt:
            self.interrupted = True
            self._notes.append("Tuning was interrupted. The winners found until then were confirmed as usual.")
            self._progress("interrupted; confirming what was found (Ctrl-C again to stop now)")

    def _find_winners(self) -> None:
        self._planner.run()

    def _audit(self) -> None:
        """A winner that fails is dropped, and its runner-up or a smaller region gets a chance. None stays unchecked."""
        passed: set[str] = set()
        for audits_left in reversed(range(_MOST_AUDITS)):
            if not (unchecked := self._planner.plan.winners.keys() - passed):
                return
            faults = self._faults(passed)
            passed |= unchecked - faults.keys()
            for key, fault in faults.items():
                self._planner.entries[key].dropped = fault
            try:
                for key, fault in faults.items() if audits_left else ():
                    self._planner.promote_runner_up(key, fault)
                if faults and audits_left and not self.interrupted:
                    self._planner.fill_gaps()
            except Exception as error:
                self._notes.append(f"No runner-up could be tried: {summarize(error)}")

    def _faults(self, passed: set[str]) -> Mapping[str, str]:
        plan = self._planner.plan
        self._progress("checking the winners on the model's activations")
        try:
            for problem, winner in plan.without(*passed).solved:
                if winner.kind == "kernel":
                    preload(winner, problem.inputs)
            with self.lease.hold(), self._permissions.settings():
                return audit(self._capture.graphs, plan, self._tf32, passed)
        except Exception as error:
            fault = f"it could not be checked on the model's activations: {summarize(error)}"
            return dict.fromkeys(plan.winners.keys() - passed, fault)
        finally:
            self._workload.reset()

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        """A stage that fails costs its gains and no more: the later ones work with what there is."""
        started = time.monotonic()
        try:
            yield
        except BurnishError:
            raise
        except Exception as error:
            self._notes.append(f"The {name} stage failed: {summarize(error)}")
        finally:
            self._seconds[name] = time.monotonic() - started

    @property
    def result(self) -> Variant:
        return (self.contest.winner or self.contest.baseline).variant

    def recipe(self) -> Recipe:
        entries = self._planner.entries
        plan = self.result.plan and self.result.plan.without(*(key for key, each in entries.items() if each.dropped))
        return self._recipe(self.contest, self._workload, plan, entries.values())

    def _recipe(self, contest: Contest, workload: Workload, plan: Plan | None, entries: Iterable[Entry]) -> Recipe:
        result = (contest.winner or contest.baseline).variant
        return Recipe(
            plan=plan,
            cuda_graphs=result.cuda_graphs,
            max_autotune=result.max_autotune,
            permissions=result.permissions,
            signature=signature_of(leaves_of(*workload.call)),
            outline=outline_of(self._workload.model),
            graphs=tuple(dict.fromkeys(result.graph_keys)),
            machine=Machine.of(self._workload.device),
            summary=self._summary(contest, workload, entries),
        )

    def _summary(self, contest: Contest, workload: Workload, entries: Iterable[Entry]) -> Summary:
        found, variant = contest.speedup, (contest.winner or contest.baseline).variant
        result = SideSummary.of(contest.winner or contest.baseline)
        notes = list(self._notes)
        if contest.caveat:
            notes.append(f"The whole model was compared with eager only, for gross faults: {contest.caveat}.")
        if not self._tuner.card.has_tensor_cores:
            tried = "rewrites and kept winners" if self._tuner.kept else "rewrites"
            notes.append(f"Burnish's kernels need an NVIDIA GPU from Ampere on. Only {tried} were tried.")
        clocks = {"total": time.monotonic() - self._started, "held": self.lease.held_s, "waited": self.lease.waited_s}
        return Summary(
            status="improved" if found else "kept-baseline",
            speedup=found.ratio if found else 1.0,
            interval=(found.low, found.high) if found else None,
            ms=result.ms,
            peak_bytes=result.peak_bytes,
            runs_as=result.name,
            baseline=SideSummary.of(contest.baseline),
            sides=[SideSummary.of(side) for side in contest.baselines + contest.challengers],
            regions=[RegionSummary.of(entry, found is not None) for entry in entries],
            kernel_share=contest.kernel_share,
            graphs=len(self._capture.graphs),
            graph_breaks=self._capture.breaks,
            notes=notes,
            card=self._tuner.card.name,
            software=software_versions(),
            inputs=[str(TensorSpec.of(leaf)) for leaf in torch_api.tree_leaves(workload.call) if is_static(leaf)],
            tf32=Tf32.PRODUCTS in self._tf32,
            may_compile=contest.may_compile,
            train=self._workload.train,
            precision=variant.permissions.precision,
            frozen=variant.permissions.freeze and variant.plan is not None,
            regions_tuned=self._tuner.tuned,
            seconds={name: round(seconds, 2) for name, seconds in (self._seconds | clocks).items()},
            ceilings=self._tuner.known_ceilings,
        )

"""`burnish.optimize`: the stages in order, and what is left standing if one of them fails or is interrupted."""

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeVar, cast

import torch

from burnish.codegen.build import preload
from burnish.compiler.audit import audit
from burnish.compiler.capture import Capture, capture
from burnish.compiler.confirm import Contest
from burnish.compiler.dropin import dropin, unwrap
from burnish.compiler.planning import Planner
from burnish.compiler.runtime import Runtime
from burnish.compiler.summary import RegionSummary, SideSummary, Summary
from burnish.core import torch_api
from burnish.core.errors import BurnishError, summarize
from burnish.core.precision import Tf32
from burnish.core.progress import Progress
from burnish.core.task import Model
from burnish.core.tensors import TensorSpec, is_static
from burnish.judge import checks
from burnish.judge.lease import Lease
from burnish.judge.settings import tf32_permissions
from burnish.judge.workload import Workload
from burnish.search.executor import shared_zygote
from burnish.search.tuner import Tuner, software_versions

AnyModel = TypeVar("AnyModel", bound=Model)


def optimize(
    model: AnyModel,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float = 60,
    precision: str = "strict",
    train: bool = False,
    freeze: bool = False,
    dynamic_shapes: Any = None,
    baseline: str = "compile",
    progress: bool = True,
) -> AnyModel:
    """Return a drop-in for `model` that is verified, and no slower than eager or `torch.compile` on this call.

    The result shares the model's parameters and reads them at each call. The model, its inputs, the random state and
    PyTorch's settings are left as they were. Ctrl-C ends the tuning and keeps what was found.

    Args:
        model: A module or a function.
        args: The positional arguments of a typical call, or its one tensor.
        kwargs: That call's keyword arguments.
        budget: Seconds of tuning. Capture, baselines and confirmation come on top.
        precision, train, freeze, dynamic_shapes: Reserved. This version takes only their defaults.
        baseline: "compile" is the fastest of eager and `torch.compile`, with and without CUDA graphs. "all" adds
            max-autotune, which can take minutes.
        progress: Whether to say on standard error what is going on.

    Raises:
        BurnishError: The arguments are wrong, or the model fails on them in plain PyTorch.
    """
    args = (args,) if isinstance(args, torch.Tensor) else args
    _validate(model, args, kwargs, budget)
    max_autotune = wants_max_autotune(baseline)
    chosen = {"precision": precision != "strict", "train": train, "freeze": freeze, "dynamic_shapes": dynamic_shapes}
    if name := next((name for name, given in chosen.items() if given), None):
        raise BurnishError(f"This version tunes inference at strict precision and fixed shapes. Leave `{name}` out.")

    workload = Workload(unwrap(model), args, kwargs or {})
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Inductor's advice to give up accuracy
        stack.enter_context(torch_api.roomy_recompile_limits())
        if workload.device.type == "cuda":
            stack.enter_context(torch.cuda.device(workload.device))
            shared_zygote()
            checks.warm_up(workload.device)
        run = _Run(workload, budget, Progress(progress))
        with run.lease.hold():
            stack.enter_context(workload)
        run.go(max_autotune)
    contest = run.contest
    variant = (contest.winner or contest.baseline).variant
    may_compile = variant.plan is not None and any(not side.fault for side in contest.baselines[1:])
    return cast(AnyModel, dropin(workload.model, Runtime(workload, variant, run.summary(), may_compile)))


def wants_max_autotune(baseline: str) -> bool:
    if baseline not in ("auto", "compile", "all"):
        raise BurnishError(f"The baseline for optimizing is 'compile' or 'all', not {baseline!r}.")
    return baseline == "all"


def _validate(model: object, args: object, kwargs: object, budget: object) -> None:
    if not callable(model) or isinstance(model, type):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise BurnishError(f"`model` must be a module or a function, not {given}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise BurnishError("`model` is TorchScript, which torch.compile cannot read. Pass the module it was made from.")
    if not isinstance(args, tuple | list):
        hint = "Pass keyword arguments as `kwargs`." if isinstance(args, Mapping) else "For one argument write `(x,)`."
        raise BurnishError(f"`args` must be a tuple of the call's arguments, not {type(args).__name__}. {hint}")
    if not isinstance(kwargs, Mapping | None):
        raise BurnishError(f"`kwargs` must be a dict of the call's keyword arguments, not {type(kwargs).__name__}.")
    if not isinstance(budget, int | float) or not 0 <= budget < float("inf"):
        raise BurnishError(f"The budget must be a number of seconds, 0 or more, not {budget!r}.")


class _Run:
    def __init__(self, workload: Workload, budget: float, progress: Progress) -> None:
        self.lease = Lease(workload.device)
        self.contest = Contest(workload, self.lease, progress)
        self._workload, self._progress = workload, progress
        self._tuner = Tuner(self.lease, budget)
        self._tf32 = tf32_permissions(workload.device)
        self._capture = Capture()
        self._planner = Planner([], self._tuner, self._tf32, progress)
        self._notes: list[str] = []
        self._seconds: dict[str, float] = {}
        self._started = time.monotonic()

    def go(self, max_autotune: bool) -> None:
        try:
            with closing(self._tuner):
                with self._stage("capture"):
                    self._progress("capturing the model")
                    self._capture = capture(self._workload, self.lease)
                    self._planner = Planner(self._capture.graphs, self._tuner, self._tf32, self._progress)
                    self._planner.start()
                with self._stage("baselines"):
                    self.contest.prepare_baselines(self._capture.obstacle, max_autotune)
                with self._stage("tuning"):
                    self._tune()
            with self._stage("confirmation"):
                self._audit()
                self.contest.confirm(self._planner)
        except KeyboardInterrupt:
            self._notes.append("Interrupted. This is the best result that had been confirmed.")
        finally:
            self.contest.release_losers()

    def _tune(self) -> None:
        try:
            self._planner.run()
        except KeyboardInterrupt:
            self._notes.append("Tuning was interrupted. The winners found until then were confirmed as usual.")
            self._progress("interrupted; confirming what was found (Ctrl-C again to stop now)")

    def _audit(self) -> None:
        plan = self._planner.plan
        if not plan.winners:
            return
        self._progress("checking the winners on the model's activations")
        try:
            for key, winner in plan.winners.items():
                if winner.kind == "kernel":
                    preload(winner, self._planner.entries[key].problem.inputs)
            with self.lease.hold():
                faults = audit(self._capture.graphs, plan, self._tf32)
        except Exception as error:
            faults = dict.fromkeys(
                plan.winners, f"it could not be checked on the model's activations: {summarize(error)}"
            )
        self._workload.reset()
        for key, fault in faults.items():
            self._planner.entries[key].dropped = fault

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

    def summary(self) -> Summary:
        contest, found = self.contest, self.contest.speedup
        result = SideSummary.of(contest.winner or contest.baseline)
        notes = list(self._notes)
        if contest.caveat:
            notes.append(f"The whole model was compared with eager only, for gross faults: {contest.caveat}.")
        if not self._tuner.card.has_tensor_cores:
            notes.append("Burnish's kernels need an NVIDIA GPU from Ampere on. Only rewrites were tried.")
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
            regions=[RegionSummary.of(entry, found is not None) for entry in self._planner.entries.values()],
            kernel_share=contest.kernel_share,
            graphs=len(self._capture.graphs),
            graph_breaks=self._capture.breaks,
            notes=notes,
            card=self._tuner.card.name,
            software=software_versions(),
            inputs=[str(TensorSpec.of(leaf)) for leaf in torch_api.tree_leaves(self._workload.call) if is_static(leaf)],
            tf32=Tf32.PRODUCTS in self._tf32,
            regions_tuned=self._tuner.tuned,
            seconds={name: round(seconds, 2) for name, seconds in (self._seconds | clocks).items()},
        )

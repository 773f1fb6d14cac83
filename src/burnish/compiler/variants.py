"""The ways to run a model that compete in the end: eager, `torch.compile`, and a plan, with and without CUDA graphs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, GraphModule

from burnish.compiler.dropin import Forward, dropin, plain_forward
from burnish.compiler.identity import graph_key
from burnish.compiler.kernel_ops import kernel_op, recording_calls
from burnish.compiler.permissions import NONE, Permissions
from burnish.compiler.recordings import StepReplay, can_record
from burnish.compiler.recurrences import lifting
from burnish.compiler.replays import Replay, bytes_to_copy
from burnish.compiler.stitch import cache_key, stitch
from burnish.compiler.training_replays import TrainingReplay
from burnish.core import dynamo_api, inductor_api, torch_api
from burnish.core.cuda_graphs import on_trial
from burnish.core.errors import summarize
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.core.task import Model
from burnish.core.tensors import is_static
from burnish.judge.lease import Lease
from burnish.judge.memory import PeakMemory
from burnish.judge.settings import tf32_permissions
from burnish.judge.timing import host_ms
from burnish.judge.workload import Workload

_WARM_UP_CALLS = 3  # with CUDA graphs the first call warms up, the second records and the third replays
_MOST_BYTES_PER_MS = 12e9  # half as much again as the fastest card moves


class Variant:
    """Eager, if `plan` is None. With an empty plan, Inductor gets exactly the graph that `torch.compile` gives it.

    With `eager_random`, random ops draw what eager's would, so that values can be compared. That is slower, and such
    a variant is never timed.
    """

    def __init__(
        self,
        model: Model,
        plan: Plan | None,
        cuda_graphs: bool = False,
        eager_random: bool = False,
        max_autotune: bool = False,
        permissions: Permissions = NONE,
    ) -> None:
        self.plan, self.cuda_graphs, self.max_autotune, self.permissions = plan, cuda_graphs, max_autotune, permissions
        self.graph_keys: list[str] = []
        """Of the graphs that it has compiled."""
        self.notes: list[str] = []
        """What has come to light in calls."""
        self._eager_random = eager_random
        self._graphs: list[Callable[..., Any]] = []
        self.peak_bytes: int | None = None
        """The most GPU memory that a call takes beyond its inputs and the weights, with its CUDA graphs' own."""
        self._runs, self._launch_ms, self._copied_bytes = 0, math.inf, 0
        self._given: set[int] = set()
        self._lease: Lease | None = None
        forward = plain_forward(model)
        if plan is not None:
            self._define_ops(plan)
            conditions: list[Any] = [lifting] * bool(plan.winners) + [inductor_api.freezing] * permissions.freeze
            forward = self._compiled(forward, conditions)
        self.forward = permissions.applied_to(forward)

    @property
    def name(self) -> str:
        runner = "eager" if self.plan is None else "burnish" if self.plan.winners else "torch.compile"
        precision = f" {self.permissions.precision}" * self.permissions.is_lossy
        return runner + precision + " max-autotune" * self.max_autotune + " + CUDA graphs" * self.cuda_graphs

    @property
    def could_gain_by_replay(self) -> bool:
        """After a warm-up. CUDA graphs save at most the host's time, and they copy the inputs and the outputs."""
        return 2 * self._copied_bytes / _MOST_BYTES_PER_MS < self._launch_ms

    def can_replay(self, workload: Workload) -> bool:
        """Whether its kind has a form with CUDA graphs."""
        return workload.device.type == "cuda"

    def warm_up(self, workload: Workload, lease: Lease) -> str | None:
        """Compile, and prove that a call runs as the name says. Returns why not, if not."""
        model = dropin(workload.model, self.forward)
        if self.plan is None:
            if workload.device.type == "cuda":
                with lease.hold(), PeakMemory(workload.device) as peak:
                    workload.run(model)
                workload.reset()
                self.peak_bytes = peak.nbytes
            return None
        try:
            self._lease = lease  # taken only while a graph runs, not while it compiles
            workload.run(model)
            self._lease = None
            with lease.hold(), PeakMemory(workload.device) as peak, on_trial() as obstacles:
                for _ in range(_WARM_UP_CALLS - 1):
                    workload.reset()
                    self._runs, self._copied_bytes, compiled = 0, 0, len(self._graphs)
                    self._given = {id(leaf) for leaf in torch_api.tree_leaves(workload.call)}
                    with _counting_replays() as replays, recording_calls() as calls:
                        self._launch_ms = min(self._launch_ms, host_ms(partial(workload.run, model)))
        except Exception as error:
            return f"it raised {summarize(error)}"
        finally:
            self._lease, self._given = None, set()
            workload.reset()
        self.peak_bytes = peak.nbytes
        has_kernels = any(winner.kind == "kernel" for winner in self.plan.winners.values())
        objections = {
            "Dynamo compiled nothing of the model": not self._runs,
            "it compiles again on every call": len(self._graphs) > compiled,
            ": ".join(["no CUDA graph could be recorded", *obstacles[:1]]): self.cuda_graphs and not replays,
            "none of the plan's kernels ran": has_kernels and not self.cuda_graphs and not calls,
        }
        return next((objection for objection, holds in objections.items() if holds), None)

    def release(self) -> None:
        """Free the code and memory of a variant that lost. Dynamo's cache keeps the object itself alive."""
        self._graphs.clear()

    def _define_ops(self, plan: Plan) -> None:
        """Code from Inductor's cache calls them without any stitching."""
        for problem, winner in plan.solved:
            if winner.kind == "kernel":
                kernel_op(problem, winner)
            else:
                winner.load()  # which registers any op of the library that it calls

    def _compiled(self, forward: Forward, conditions: Sequence[Any]) -> Forward:
        return dynamo_api.compile_within(forward, self._compile, *conditions)

    def _compile(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        assert self.plan is not None
        tf32 = _tf32_for(inputs)
        self.graph_keys.append(graph_key(module, tf32))
        edit, key = self._edit(self.plan, tf32) if self.plan.winners else (None, None)
        trains = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)
        index, replay = len(self._graphs), Replay(module) if self.cuda_graphs and not trains else None
        is_step = replay and replay.owns_all_outputs and any(each.writes for each in self.plan.winners.values())
        recorder = TrainingReplay if trains else StepReplay if is_step else None
        recorder = recorder if self.cuda_graphs and can_record(module) else None
        modes = bool(replay and not recorder), self._eager_random, self.max_autotune
        compiled = inductor_api.compile_graph(module, inputs, edit, key, *modes)
        self._graphs.append(recorder(compiled) if recorder else compiled)

        def run(*args: Any) -> Any:
            self._runs += 1
            if not (self._lease or self._given or replay):  # every call after the warm-up: each microsecond counts
                return self._graphs[index](*args)
            with self._lease.hold() if self._lease else nullcontext():
                outputs = replay(self._graphs[index], args) if replay else self._graphs[index](*args)
            if self._given:
                self._copied_bytes += bytes_to_copy(args, outputs, self._given)
            return outputs

        return run

    def _edit(self, plan: Plan, tf32: Tf32) -> tuple[Callable[[Graph], object], str | None]:
        """For the graph at hand, with the key by which Inductor's caches know it."""
        return partial(stitch, plan=plan, tf32=tf32), cache_key(plan, tf32)


def compile_for_any_shapes(model: Model, plan: Plan | None) -> Forward:
    """`torch.compile`, with the plan's winners wherever a graph of fixed shapes has their regions.

    The backend is its own, or a later dynamic compilation could shadow a tuned one in Dynamo's cache.
    """

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        if not (plan and plan.winners and all(map(is_static, fakes))):
            return inductor_api.compile_graph(module, inputs)
        tf32 = _tf32_for(inputs)
        return inductor_api.compile_graph(module, inputs, partial(stitch, plan=plan, tf32=tf32), cache_key(plan, tf32))

    return torch.compile(plain_forward(model), backend=backend)


def _tf32_for(inputs: Sequence[Any]) -> Tf32:
    on_gpu = any(isinstance(each, torch.Tensor) and each.is_cuda for each in inputs)
    return tf32_permissions(torch.device("cuda" if on_gpu else "cpu"))


@contextmanager
def _counting_replays() -> Iterator[list[None]]:
    replays: list[None] = []
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph))):
        yield replays

"""The ATen graphs that a model's call runs, with their real inputs. No code is generated."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from burnish.compiler.dropin import dropin, plain_forward
from burnish.compiler.joint import cut_out_attention
from burnish.compiler.permissions import NONE, Permissions
from burnish.compiler.recurrences import LoopWatch, UnrolledLoopError, lifting
from burnish.core import dynamo_api, inductor_api
from burnish.core.task import Model
from burnish.judge.lease import Lease
from burnish.judge.workload import Workload


@dataclass
class CapturedGraph:
    module: GraphModule
    inputs: list[Any]
    """Of its first run."""
    runs: int = 0
    """In one call of the model."""


@dataclass
class Capture:
    graphs: list[CapturedGraph] = field(default_factory=list)
    breaks: list[str] = field(default_factory=list)
    obstacle: str | None = None
    """Why the model should not be compiled at all. There are then no graphs."""
    traced: int = 0
    """The graphs that Dynamo made for this call. Others it had from an earlier one."""


def capture(workload: Workload, lease: Lease, permissions: Permissions = NONE) -> Capture:
    with capturing(workload.model, lease, permissions) as capture_call:
        return capture_call(workload)


@contextmanager
def capturing(
    model: Model, lease: Lease, permissions: Permissions, compiler: Callable[..., Any] = dynamo_api.compile_within
) -> Iterator[Callable[[Workload], Capture]]:
    """For several calls of one model, which share their graphs as far as `compiler` lets them."""
    graphs: dict[int, CapturedGraph] = {}
    breaks: list[str] = []
    watch = LoopWatch()

    def record(module: GraphModule, inputs: list[Any]) -> None:
        graphs.setdefault(id(module), CapturedGraph(module, inputs)).runs += 1

    lowered: list[Callable[..., Any]] = []

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        breaks.extend(filter(None, [dynamo_api.break_after(module)]))
        index = len(lowered)
        lowered.append(inductor_api.lower_only(module, inputs, record, cut_out_attention))

        def run(*args: Any) -> Any:
            with lease.hold():
                return lowered[index](*args)

        return run

    forward = permissions.applied_to(compiler(plain_forward(model), backend, lambda: lifting(watch)))

    def capture_call(workload: Workload) -> Capture:
        before = len(lowered)
        try:
            with dynamo_api.graph_breaks() as unplaced:
                workload.run(dropin(model, forward))
            breaks.extend([reason for reason in unplaced if not any(placed.startswith(reason) for placed in breaks)])
            return Capture(list(graphs.values()), list(dict.fromkeys(breaks)), traced=len(lowered) - before)
        except UnrolledLoopError as loop:
            return Capture(obstacle=str(loop))
        finally:
            workload.reset()
            graphs.clear()

    try:
        yield capture_call
    finally:
        lowered.clear()  # Dynamo's cache keeps the backend alive, and with it whatever these hold
        watch.forget()

"""The ways to run the reference that a candidate is timed against."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from burnish.compiler.dropin import dropin, unwrap
from burnish.compiler.variants import Variant
from burnish.core import dynamo_api
from burnish.core.nouns import Plan
from burnish.core.task import Model
from burnish.judge.lease import Lease
from burnish.judge.tolerance import compare
from burnish.judge.workload import Workload
from burnish.referee.calling import Caller, as_tensor

EAGER = "eager"


class _Calls(Workload):
    def __init__(self, model: Model, caller: Caller, inputs: Sequence[Any]) -> None:
        super().__init__(model, inputs, {})
        self._caller = caller

    def run(self, model: Model, call: Any = None) -> list[torch.Tensor]:
        return [as_tensor(leaf) for leaf in self._caller.run(model, self.call[0]).values()]


def prepare(
    model: Model, caller: Caller, inputs: Sequence[Any], kind: str
) -> tuple[dict[str, Model], dict[str, str | None]]:
    """Each by name, and why it cannot be used, if it did not run as named or is far from eager."""
    models: dict[str, Model] = {EAGER: model}
    faults: dict[str, str | None] = {EAGER: None}
    if kind == EAGER:
        return models, faults
    calls = _Calls(unwrap(model), caller, inputs)
    lease = Lease(calls.device)
    with lease.hold(shared=True):
        calls.__enter__()
    for max_autotune in (False, True) if kind == "all" else (False,):
        for cuda_graphs in (False, True) if calls.device.type == "cuda" else (False,):
            variant = Variant(calls.model, Plan(), cuda_graphs, max_autotune=max_autotune)
            models[variant.name] = dropin(calls.model, variant.forward)
            # max-autotune times its choices while it compiles.
            with lease.hold() if max_autotune else nullcontext(), dynamo_api.roomy_recompile_limits():
                fault = variant.warm_up(calls, lease)
            with lease.hold(shared=True):
                faults[variant.name] = fault or _gross_fault(calls, models[variant.name])
    return models, faults


def _gross_fault(calls: _Calls, compiled: Model) -> str | None:
    if calls.is_random:
        return None
    results = []
    for model in (compiled, calls.model):
        results.append([each.clone() if each.nbytes < 1 << 28 else each for each in calls.run(model)])
        calls.reset()
    fault = compare(results[0], results[1], None, strict=False).fault
    return fault and f"its {fault}"

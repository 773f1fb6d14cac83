"""Checks a plan's winners strictly, on the activations that the user's own inputs produce."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from burnish.compiler.capture import CapturedGraph
from burnish.compiler.regions import Region
from burnish.compiler.stitch import replace, rounds
from burnish.core import inductor_api, source
from burnish.core.errors import summarize
from burnish.core.graphs import value
from burnish.core.nouns import Candidate, Forward, Plan
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec
from burnish.judge.checks import Trial


def audit(graphs: Sequence[CapturedGraph], plan: Plan, tf32: Tf32, passed: Container[str] = ()) -> Mapping[str, str]:
    """The fault of each winner that fails anywhere in the model, by its problem's key. Those `passed` are skipped."""
    faults: dict[str, str] = {}
    for captured in graphs:
        module = inductor_api.copy_module(captured.module)
        for placed in rounds(module.graph, plan, tf32):
            if unchecked := [each for each in placed if each[0].problem.key not in passed]:
                # The graph has autocast's casts in it already.
                with torch.autocast(value(unchecked[0][0].outputs[0]).device.type, enabled=False):
                    _Auditor(module, unchecked, faults).run(*captured.inputs)
            for region, winner in placed:
                replace(region, winner)
    return faults


class _Auditor(torch.fx.Interpreter):
    """Runs a graph op by op, and checks each region once its inputs are there. Activations are not kept."""

    def __init__(
        self, module: torch.fx.GraphModule, placed: Sequence[tuple[Region, Candidate]], faults: dict[str, str]
    ) -> None:
        super().__init__(module)
        self._faults = faults
        self._ends = {region.nodes[-1]: (region, winner) for region, winner in placed}
        self._owners = {node: region for region, _ in placed for node in region.nodes}
        self._seen: dict[torch.fx.Node, dict[torch.fx.Node, torch.Tensor]] = {}

    def run_node(self, node: torch.fx.Node) -> Any:
        if region := self._owners.get(node):
            seen = self._seen.setdefault(region.nodes[-1], {})
            seen |= {each: self.env[each] for each in node.all_input_nodes if each in region.inputs}
        if node in self._ends:
            self._check(*self._ends[node], self._seen.pop(node))
        return super().run_node(node)

    def _check(self, region: Region, winner: Candidate, seen: Mapping[torch.fx.Node, torch.Tensor]) -> None:
        problem = region.problem
        pairs = zip((seen[node] for node in region.inputs), problem.inputs, strict=True)
        inputs = [tensor if TensorSpec.of(tensor) == spec else spec.holding(tensor) for tensor, spec in pairs]
        try:
            fault = Trial(problem, inputs).check(_as_it_runs(winner), exact_layout=winner.kind == "kernel").fault
        except Exception as error:
            fault = f"it raised {summarize(error)}"
        if fault:
            self._faults.setdefault(problem.key, f"on the model's activations, {fault}")


def _as_it_runs(winner: Candidate) -> Forward:
    """A kernel that writes in place is checked by what it leaves in copies of those inputs."""
    if not (writes := winner.writes):
        return winner.load()

    def forward(*inputs: torch.Tensor) -> list[torch.Tensor]:
        own = [TensorSpec.of(each).holding(each) if at in writes.values() else each for at, each in enumerate(inputs)]
        outputs = source.load(winner.source).forward_in_place(*own)
        return [own[writes[at]] if at in writes else each for at, each in enumerate(outputs)]

    return forward

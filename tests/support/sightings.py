"""Finding the library's ops in a model, and judging what is found."""

import torch
from torch._subclasses import FakeTensorMode

from burnish.compiler.audit import audit
from burnish.compiler.capture import capture
from burnish.compiler.library import find_ops
from burnish.compiler.stitch import stitch
from burnish.core.inductor_api import copy_module, trace
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.judge.checks import check_on_drawn_inputs
from burnish.judge.lease import Lease
from burnish.judge.workload import Workload

CPU = torch.device("cpu")


def sightings(model, *args):
    torch.compiler.reset()
    with torch.no_grad(), Workload(model, args, {}) as workload:
        (captured,) = capture(workload, Lease(workload.device)).graphs
    graph = copy_module(captured.module).graph
    stitch(graph, Plan(), Tf32.NONE)
    return captured, find_ops(graph, Tf32.NONE)


def traced_sightings(function, *args):
    """Of a function of tensors alone, in a fraction of the time that capture takes."""
    graph = trace(function, list(map(FakeTensorMode().from_tensor, args)))
    stitch(graph, Plan(), Tf32.NONE)
    return find_ops(graph, Tf32.NONE)


def fault_of(problem, candidate, device=CPU):
    return check_on_drawn_inputs(problem, candidate, candidate.load(), device).fault


def assert_found(op, model, *args):
    """It passes the judge on drawn inputs and on the model's own, and takes its place in the graph."""
    captured, (found,) = sightings(model, *args)
    problem, (candidate,) = found.region.problem, found.candidates()
    assert candidate.name == f"burnish.ops.{op}" and fault_of(problem, candidate, args[0].device) is None
    plan = Plan.of([(problem, candidate)])
    with torch.no_grad():
        assert not audit([captured], plan, Tf32.NONE)
        assert stitch(captured.module.graph, plan, Tf32.NONE) == {problem.key}
    assert [node.target for node in captured.module.graph.nodes].count(getattr(torch.ops.burnish, op).default) == 1
    return problem, plan

"""Plans whose "kernels" are the regions' own PyTorch code, so that stitching can be tested on any device."""

from burnish.compiler.capture import capture
from burnish.compiler.partition import partition
from burnish.compiler.stitch import stitch
from burnish.core.nouns import Candidate, Plan
from burnish.core.precision import Tf32
from burnish.core.torch_api import copy_module
from burnish.judge.lease import Lease


def edited(problem, statement="pass", name="edited", kind="kernel"):
    """The reference, with a statement that may change its list of `results`."""
    body = f"def forward(*inputs):\n    results = list(reference(*inputs))\n    {statement}\n    return results\n"
    return Candidate(name, kind, problem.source.replace("def forward", "def reference") + body)


def captured_plan(workload, statement="pass"):
    graphs = capture(workload, Lease(workload.device)).graphs
    problems = []
    for captured in graphs:
        graph = copy_module(captured.module).graph
        stitch(graph, Plan(), Tf32.NONE)
        problems += [site.regions[0].problem for site in partition(graph, Tf32.NONE)]
    return graphs, Plan({problem.key: edited(problem, statement) for problem in problems})

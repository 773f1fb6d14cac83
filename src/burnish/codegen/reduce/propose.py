"""Candidates from the reduction template."""

from collections.abc import Sequence

from torch.fx import Graph, Node

from burnish.codegen.reduce.match import around
from burnish.codegen.reduce.ops import Reducer
from burnish.codegen.reduce.render import render
from burnish.codegen.reduce.schedule import Schedule
from burnish.codegen.reduce.space import tilings
from burnish.codegen.reduce.spec import Reduction, describe
from burnish.codegen.template import Choices, Template
from burnish.core.device import Card
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

LEAST_ELEMENTS = 1 << 17  # fewer pass through memory in less time than a launch takes


def find(graph: Graph, taken: set[Node]) -> list[Choices]:
    """Each reduction with all that can join it. Earlier ones choose first, so each keeps its own epilogue."""
    places: list[Choices] = []
    for node in graph.nodes:
        reducer = Reducer.of(node)
        if not reducer or reducer.node is not node or node in taken or not node.users:
            continue
        if reducer.frame.rows * reducer.frame.cols < LEAST_ELEMENTS:
            continue
        if (nodes := around(reducer, taken)) and (reduction := describe(nodes)) and _may_gain(reduction):
            taken.update(nodes)
            places.append([nodes])
    return places


def _may_gain(reduction: Reduction) -> bool:
    """Inductor reads the input of a plain sum or maximum once too, and splits it when rows are few."""
    schedule = Schedule(reduction, online=False)
    return bool(reduction.inputs) and (
        len(schedule.sweeps) > 1 or any(fold.kind == "moments" for fold in schedule.folds)
    )


def candidates(nodes: Sequence[Node], tf32: Tf32, card: Card) -> list[Candidate]:
    """The few tilings that are worth compiling for a region that `find` gave, best guess first."""
    reduction = describe(nodes)
    assert reduction is not None, "`find` gives only regions that can be described"
    return [Candidate(str(tiling), "kernel", render(reduction, tiling, card)) for tiling in tilings(reduction, card)]


TEMPLATE = Template(find, candidates)

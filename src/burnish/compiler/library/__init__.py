"""Finds ops of the library where a model writes them in plain PyTorch. Each find is offered and judged as a rewrite."""

from collections.abc import Callable
from contextlib import suppress

from torch.fx import Graph, Node

from burnish.compiler.library import entmax, experts, indexer, messages, neighbours, sparse_attention, triangles
from burnish.compiler.library.reading import MismatchError
from burnish.compiler.library.sighting import Call, Sighting
from burnish.compiler.library.unsharing import unshare
from burnish.core.precision import Tf32

READERS: tuple[Callable[[Node], Call], ...] = tuple(
    each.read for each in (entmax, experts, indexer, messages, neighbours, sparse_attention, triangles)
)
"""Each takes the node at which its op would end, and raises MismatchError if it does not end there."""


def find_ops(graph: Graph, tf32: Tf32) -> list[Sighting]:
    """The graph may gain nodes: an attention gets its own copy of the masks and views that it shares."""
    calls = _calls(graph)
    changes = [unshare(call) for call in calls if call.copies_shared]
    found = []
    for call in _calls(graph) if any(changes) else calls:
        with suppress(MismatchError):
            found.append(Sighting.of(call, tf32))
    return found


def _calls(graph: Graph) -> list[Call]:
    found = []
    for node in graph.nodes:
        for read in READERS if node.op == "call_function" else ():
            with suppress(MismatchError):
                found.append(read(node))
    return found

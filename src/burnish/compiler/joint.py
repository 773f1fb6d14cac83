"""What is stitched before a graph is split into its forward and its backward.

That is attention. The split decides what is saved, and would keep the scores. Between two opaque calls it keeps only
what the first returns.
"""

import operator
from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, Node

from burnish.codegen.attention.backward.pairs import HALF, Half, Pair, pairs_in
from burnish.compiler.editing import add_call
from burnish.compiler.kernel_ops import kernel_op
from burnish.compiler.regions import Region
from burnish.core import inductor_api, torch_api
from burnish.core.graphs import dependents, is_random, value
from burnish.core.nouns import Candidate, Plan, Problem
from burnish.core.precision import Tf32

_PARTNER = "burnish_partner"
_TAGS = ("partitioner_tag", "recompute", "ac_graph_id", "seq_nr", "stack_trace")  # which guide the split


def cut_out_attention(graph: Graph) -> None:
    """For capture: each half of each attention becomes a call of its reference, which `partition` takes as a region."""
    for pair in _pairs(graph):
        splice_references(pair)


def splice_references(pair: Pair) -> list[Node]:
    halves = pair.forward, pair.backward
    calls = _splice(pair, Tf32.NONE, lambda problem: Candidate("reference", "kernel", problem.source))
    for call, half, other in zip(calls, halves, reversed(halves), strict=True):
        call.meta |= {HALF: half, _PARTNER: None if pair.is_fused else other}
    return calls


def stitch_attention(graph: Graph, plan: Plan, tf32: Tf32) -> set[str]:
    """Returns the keys of the regions found. An attention without winners stays as it was."""
    found: set[str] = set()
    for pair in _pairs(graph):
        keys = {Region(half.nodes, tf32).problem.key for half in (pair.forward, pair.backward)}
        is_there = plan.device in (None, value(pair.forward.outputs[0]).device)
        if is_there and (pair.is_fused or keys <= plan.winners.keys()):
            _splice(pair, tf32, lambda problem: plan.winners.get(problem.key))
            found |= keys & plan.winners.keys()
    return found


def lacks_partner(region: Region, plan: Plan) -> bool:
    """Spelled-out attention needs a winner for both halves. Others would round the scores differently."""
    partner: Half | None = region.nodes[0].meta.get(_PARTNER)
    return partner is not None and Region(partner.nodes, region.tf32).problem.key not in plan.winners


def _pairs(graph: Graph) -> Iterator[Pair]:
    """What Inductor's patterns would turn into a fused op waits for them, so that PyTorch's kernel competes."""
    left = None
    for pair in pairs_in(graph):
        if not pair.is_fused and left is None:
            left = inductor_api.left_by_patterns(graph)
        if pair.is_fused or (left and pair.backward.anchor.name in left):
            yield pair


def _splice(pair: Pair, tf32: Tf32, kernel_for: Callable[[Problem], Candidate | None]) -> list[Node]:
    """Replace each half for which there is a kernel. Returns the calls."""
    graph = pair.forward.anchor.graph
    calls: list[Node] = []
    results: dict[Node, Node] = {}
    for half in (pair.forward, pair.backward):
        problem = Region(half.nodes, tf32).problem
        if kernel := kernel_for(problem):
            inputs = [results.get(each, each) for each in half.inputs]
            calls.append(call := _call_instead(half, kernel_op(problem, kernel), inputs))
            results |= dict(zip(half.outputs, sorted(call.users), strict=True))
    for seed in pair.seeds if pair.forward.outputs[0] in results else ():
        with graph.inserting_before(seed), torch_api.fake_mode(like := value(seed)):
            blank = graph.call_function(
                torch.ops.aten.empty.memory_format, (list(like.shape),), {"dtype": like.dtype, "device": like.device}
            )
            blank.meta["val"] = torch.empty_like(like)
        results[seed] = blank
    old = [each for each in results if each.graph is graph]
    for node in old:
        node.replace_all_uses_with(results[node])
    _erase_unused([*old, *(results[each] for each in pair.seeds if each in results)])
    return calls


def _call_instead(half: Half, op: object, inputs: list[Node]) -> Node:
    """It stands where its last result was made. Whatever read an earlier one before that moves behind it."""
    graph = half.anchor.graph
    own = [each for each in half.outputs if each.graph is graph]
    last, late = max(own), dependents(own)
    with graph.inserting_before(last):
        call = add_call(graph, op, *inputs)
        call.meta["eager_input_vals"] = (tuple(map(value, inputs)), {})
        items = [add_call(graph, operator.getitem, call, index) for index in range(len(half.outputs))]
    for node in late:
        last.prepend(node)
    for node in (call, *items):
        node.meta |= {tag: half.anchor.meta[tag] for tag in _TAGS if tag in half.anchor.meta}
    return call


def _erase_unused(nodes: list[Node]) -> None:
    """With all that only they read. Dead code elimination would keep a fused op, since that may draw numbers."""
    erased: set[Node] = set()
    for node in nodes:
        unused = all(user.target is operator.getitem and not user.users for user in node.users)
        if unused and node not in erased and node.op == "call_function" and not is_random(node.target):
            nodes += node.all_input_nodes
            for each in (*node.users, node):
                erased.add(each)
                node.graph.erase_node(each)

"""Puts a plan's winners into a graph. It is a pure look-up of regions by their keys: nothing here measures."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.fx import Graph, Node

from burnish.compiler.constants import place_constants
from burnish.compiler.editing import add_call, add_copy_like, evaluate, is_view
from burnish.compiler.joint import lacks_partner, stitch_attention
from burnish.compiler.kernel_ops import kernel_op
from burnish.compiler.layouts import choose_layouts
from burnish.compiler.library import find_ops
from burnish.compiler.locate import locate
from burnish.compiler.partition import partition
from burnish.compiler.regions import Region
from burnish.compiler.rules import find_rewrites
from burnish.core import inductor_api, source, torch_api
from burnish.core.graphs import dependents, inputs_of, is_convex, outputs_of, share_views, value
from burnish.core.nouns import Candidate, Plan
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec


def stitch(graph: Graph, plan: Plan, tf32: Tf32) -> set[str]:
    """Returns the keys of the regions found. With an empty plan, it leaves the graph in which rewrites are sought."""
    if inductor_api.is_joint(graph):
        return stitch_attention(graph, plan, tf32)
    found = set()
    for placed in rounds(graph, plan, tf32):
        for region, winner in placed:
            if not lacks_partner(region, plan):
                found.add(region.problem.key)
                replace(region, winner)
    graph.lint()
    return found


def rounds(graph: Graph, plan: Plan, tf32: Tf32) -> Iterator[list[tuple[Region, Candidate]]]:
    """Regions that have a winner and do not overlap: the rewrites, then the kernels.

    The caller replaces one round's regions before it asks for the next.
    """
    share_views(graph)
    place_constants(graph)
    if not inductor_api.is_half(graph):  # the other half counts on the layouts of what is saved
        choose_layouts(graph)
    kinds = {winner.kind for winner in plan.winners.values()}
    if "rewrite" in kinds:
        regions = [each.region for find in (find_ops, find_rewrites) for each in find(graph, tf32)]
        yield _disjoint_winners(regions + _overlooked(graph, plan, tf32, "rewrite", regions), plan)
    if "kernel" in kinds:
        regions = [region for site in partition(graph, tf32) for region in site.regions]
        yield _disjoint_winners(regions + _overlooked(graph, plan, tf32, "kernel", regions), plan)


def _overlooked(graph: Graph, plan: Plan, tf32: Tf32, kind: str, regions: Sequence[Region]) -> list[Region]:
    """The places of those problems that are not among `regions`."""
    keys = {region.problem.key for region in regions}
    missing = [key for key, winner in plan.winners.items() if winner.kind == kind and key not in keys]
    return [region for key in missing if key in plan.problems for region in locate(graph, plan.problems[key], tf32)]


def _disjoint_winners(regions: Sequence[Region], plan: Plan) -> list[tuple[Region, Candidate]]:
    taken: set[Node] = set()
    placed = []
    for region in regions:
        is_there = plan.device in (None, value(region.outputs[0]).device)
        if (winner := plan.winners.get(region.problem.key)) and is_there and taken.isdisjoint(region.nodes):
            taken.update(region.nodes)
            placed.append((region, winner))
    return placed


def replace(region: Region, winner: Candidate) -> None:
    """Compute the region with `winner` from now on."""
    if not is_convex(region.nodes):  # it may have stopped being so when another region became a single node
        return
    graph, last = region.nodes[0].graph, max(region.nodes)
    inputs, outputs, late = inputs_of(region.nodes), outputs_of(region.nodes), dependents(region.nodes)
    with graph.inserting_before(last):
        if winner.kind == "kernel" and winner.writes:
            results = _add_writing_call(kernel_op(region.problem, winner), inputs, len(outputs), winner.writes)
        elif winner.kind == "kernel":
            call = add_call(graph, kernel_op(region.problem, winner), *inputs)
            # Without this Inductor may hand the op other strides, in spite of its tag.
            call.meta["eager_input_vals"] = (tuple(map(value, inputs)), {})
            results = [add_call(graph, operator.getitem, call, index) for index in range(len(outputs))]
        else:
            results = _inline(graph, winner, inputs)
        results = [_fitted(new, old) for new, old in zip(results, outputs, strict=True)]
    for new, old in zip(results, outputs, strict=True):
        old.replace_all_uses_with(new)
    for node in late:
        last.prepend(node)
    for node in sorted(region.nodes, reverse=True):
        graph.erase_node(node)


def _add_writing_call(op: Any, inputs: Sequence[Node], count: int, writes: Mapping[int, int]) -> list[Node]:
    """The graph stays functional. Inductor lets the op write in place wherever nothing needs the old values."""
    graph, changed = inputs[0].graph, sorted(writes.values())
    operands = {f"in{index}": node for index, node in enumerate(inputs)}
    call = inductor_api.add_functional_call(graph, op, operands, changed)
    new = iter(range(count))
    first_changed = max(count - len(writes), 1)  # an op with no result returns None
    places = [first_changed + changed.index(writes[index]) if index in writes else next(new) for index in range(count)]
    results = [graph.call_function(operator.getitem, (call, place)) for place in places]
    for result, place in zip(results, places, strict=True):
        result.meta["val"] = call.meta["val"][place]
    return results


def _inline(graph: Graph, rewrite: Candidate, inputs: Sequence[Node]) -> list[Node]:
    traced = inductor_api.trace(rewrite.load(), [value(node) for node in inputs])
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    return list(torch_api.tree_leaves(graph.graph_copy(traced, copies)))


def _fitted(new: Node, old: Node) -> Node:
    """`new`, if all that reads `old` can take its layout, and otherwise a dense copy in the order of `old`'s strides.

    The views in between get their new strides here.
    """
    if TensorSpec.of(value(old)).describes(value(new)):
        return new
    changed, frontier = {old: value(new)}, [old]
    try:
        while frontier:
            for user in frontier.pop().users:
                if getattr(user.target, "namespace", None) not in ("aten", "prims") or "as_strided" in str(user.target):
                    raise ValueError("the caller or an op sees the strides")
                if is_view(user):
                    changed[user] = evaluate(user, changed)
                    frontier.append(user)
    except (ValueError, RuntimeError):  # a view that the new strides cannot express raises one of these too
        return add_copy_like(new, value(old))
    for node, fake in changed.items():
        if node is not old:
            node.meta["val"] = fake
    return new


@functools.cache
def _code_key() -> str:
    return source.digest([file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


def cache_key(plan: Plan, tf32: Tf32) -> str:
    """What Inductor's caches know a stitching by: the plan, and the code that applies it."""
    return source.digest(plan.key, tf32.value, _code_key())

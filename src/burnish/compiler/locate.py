"""Finds a problem in a graph by its reference alone. So a saved plan outlives changes in how graphs are cut."""

import ast
import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch.fx import Graph, Node

from burnish.compiler.regions import Region
from burnish.core.graphs import is_convex
from burnish.core.nouns import Problem
from burnish.core.precision import Tf32
from burnish.core.tensors import is_static
from burnish.core.torch_api import tree_leaves

_Binding = dict[str, Node]
"""The node that each variable of the reference stands for."""


class _Step(NamedTuple):
    target: str
    operands: list[str]


def locate(graph: Graph, problem: Problem, tf32: Tf32) -> Iterator[Region]:
    """Ops and their wiring propose a place. Its key, which covers constants and layouts too, decides."""
    steps = _steps(problem.source)
    for node in graph.nodes:
        start: _Binding = {}
        for binding in _completions(steps, start) if _bind(steps, start, next(reversed(steps)), node) else ():
            region = Region(tuple(sorted({binding[name] for name in steps})), tf32)
            fakes = tree_leaves([each.meta.get("val") for each in region.nodes])
            edges = [each.meta.get("val") for each in (*region.inputs, *region.outputs)]
            is_region = region.outputs and all(map(is_static, fakes + edges)) and is_convex(region.nodes)
            if is_region and region.problem.key == problem.key:
                yield region


def _steps(source: str) -> dict[str, _Step]:
    (forward,) = (each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef))
    known, steps = {argument.arg for argument in forward.args.args}, {}
    for line in forward.body:
        if isinstance(line, ast.Assign):
            names = (each for each in ast.walk(line.value) if isinstance(each, ast.Name) and each.id in known)
            operands = dict.fromkeys(each.id for each in sorted(names, key=lambda each: each.col_offset))
            target = ast.unparse(line.value.func) if isinstance(line.value, ast.Call) else "getitem"
            steps[name := ast.unparse(line.targets[0])] = _Step(target, list(operands))
            known.add(name)
    return steps


def _bind(steps: Mapping[str, _Step], binding: _Binding, name: str, node: Node) -> bool:
    """Let `name` stand for `node`, and so on upstream."""
    if name in binding:
        return binding[name] is node
    binding[name] = node
    if (step := steps.get(name)) is None:
        return True
    target = "getitem" if node.target is operator.getitem else f"torch.ops.{node.target}"
    if target != step.target or len(node.all_input_nodes) != len(step.operands):
        return False
    return all(_bind(steps, binding, *pair) for pair in zip(step.operands, node.all_input_nodes, strict=True))


def _completions(steps: Mapping[str, _Step], binding: _Binding) -> Iterator[_Binding]:
    """Steps that lead only to another output are found among the users of what is bound."""
    unbound = [name for name in steps if name not in binding]
    if not unbound:
        yield binding
    links = ((name, binding[each]) for name in unbound for each in steps[name].operands if each in binding)
    if link := next(links, None):
        for user in link[1].users:
            if _bind(steps, extended := dict(binding), link[0], user):
                yield from _completions(steps, extended)

"""A subject's reference as an ATen graph, and solutions written from that graph."""

import copy
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx

from burnish.compiler.partition import Site, partition
from burnish.compiler.regions import as_source
from burnish.compiler.rules import find_rewrites
from burnish.compiler.stitch import stitch
from burnish.core import inductor_api, torch_api
from burnish.core.graphs import dependents, value
from burnish.core.nouns import Plan
from burnish.explore.subjects import FUNCTION, Subject
from burnish.formats.problem import SEED
from burnish.judge.lease import Lease
from burnish.referee.calling import replacing

_MOST_REWRITES = 8
_FLOPS_PER_BYTE = 200  # only for choosing the region with the most work


def template_forward(*inputs: Any) -> Any:
    """Stands in a graph for the `forward` of a template's kernel, which has this name in a solution."""


@dataclass(frozen=True)
class Traced:
    subject: Subject
    graph: Graph
    body: str
    """Of a solution's entry point: it calls `FUNCTION` on the weights and inputs, and arranges the results."""

    @classmethod
    def of(cls, subject: Subject) -> "Traced":
        """Raises whatever tracing does. A graph has its sizes and scalars built in, so they must not vary."""
        if len(subject.tasks) > 1:
            raise ValueError("it has several sizes, and --case names one")
        with Lease(subject.device).hold(shared=True):
            model, inputs = subject.tasks[0].reference(subject.device), subject.tasks[0].inputs(subject.device, SEED)
        if any(isinstance(leaf, float) for leaf in torch_api.tree_leaves(inputs)):
            raise ValueError("it takes a Python float")
        weights: dict[str, torch.Tensor] = {}
        if isinstance(model, torch.nn.Module):
            if any(isinstance(each, torch.nn.RNNBase) for each in model.modules()):
                raise ValueError("its recurrent layer would be unrolled, so search its regions")
            weights = dict(model.named_parameters()) | dict(model.named_buffers())
        given, results = dict(_tensors(inputs, "inputs")), list[str]()

        def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
            arguments = tuple(replacing(inputs, dict(enumerate(tensors[len(weights) :]))))
            if isinstance(model, torch.nn.Module):
                returned = torch.func.functional_call(model, dict(zip(weights, tensors, strict=False)), arguments)
            else:
                returned = model(*arguments)
            outputs: list[torch.Tensor] = []
            results.append(_arranged(returned, outputs))
            return outputs

        with torch.no_grad():
            tensors = [each.detach() for each in (*weights.values(), *given.values())]
            fakes = make_fx(lambda *each: each, tracing_mode="fake")(*tensors).graph.find_nodes(op="placeholder")
            graph = inductor_api.trace(torch.func.functionalize(flat), [value(node) for node in fakes])
        if any(node.op == "get_attr" for node in graph.nodes):
            raise ValueError("it has a tensor that is no input, parameter or buffer")
        getters = {
            name: "parameter" if isinstance(each, torch.nn.Parameter) else "buffer" for name, each in weights.items()
        }
        arguments = [*(f"self.get_{getter}({name!r})" for name, getter in getters.items()), *given]
        return cls(subject, graph, f"results = {FUNCTION}({', '.join(arguments)})\nreturn {results[-1]}")

    def rewrites(self) -> Iterator[tuple[str, str]]:
        """What each does, and source that defines `FUNCTION`. The first takes the best form of every rewrite."""
        found = find_rewrites(self._stitched(Plan()), self.subject.tf32)[:_MOST_REWRITES]
        forms = [(each.region.problem.key, each.candidates()) for each in found]
        plans = [{key: candidates[0] for key, candidates in forms}] * (len(forms) > 1)
        plans += [{key: candidate} for key, candidates in forms for candidate in candidates]
        for winners in plans:
            steps = dict.fromkeys(each.source.partition("\n")[0].removeprefix("# ") for each in winners.values())
            yield f"apply the rewrite {', '.join(steps)}", _function(self._stitched(Plan(winners)))

    @cached_property
    def site(self) -> Site | None:
        """The place with the most work that a template can compute."""
        sites = [each for each in partition(self._stitched(Plan()), self.subject.tf32) if each.regions[0].inputs]
        costs = [site.regions[0].problem.cost for site in sites]
        work = [max(cost.flops, _FLOPS_PER_BYTE * cost.nbytes) for cost in costs]
        return sites[work.index(max(work))] if sites else None

    def around_kernel(self, kernel: str) -> str:
        """A solution in which the module `kernel` computes the site, and PyTorch the rest."""
        definitions = f"{kernel.rstrip()}\n\n\ntemplate_forward = forward\n\n{self._calling_kernel}"
        return self.subject.solution(definitions, self.body)

    @cached_property
    def _calling_kernel(self) -> str:
        assert self.site
        region, graph = self.site.regions[0], Graph()
        copies: dict[Any, Any] = {}
        graph.output(graph.graph_copy(region.nodes[0].graph, copies))
        nodes = [copies[node] for node in region.nodes]
        late = dependents(nodes)
        with graph.inserting_before(nodes[-1]):
            call = graph.call_function(template_forward, tuple(copies[node] for node in region.inputs))
            for index, node in enumerate(region.outputs):
                copies[node].replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
        for node in late:
            nodes[-1].prepend(node)
        for node in reversed(nodes):
            graph.erase_node(node)
        return re.sub(r"\w*template_forward\(", "template_forward(", _function(graph))

    def _stitched(self, plan: Plan) -> Graph:
        graph = copy.deepcopy(self.graph)
        with torch.no_grad():
            stitch(graph, plan, self.subject.tf32)
        graph.eliminate_dead_code()
        return graph


def _function(graph: Graph) -> str:
    body = [node for node in graph.nodes if node.op == "call_function"]
    text = as_source(graph.find_nodes(op="placeholder"), body, torch_api.tree_leaves(graph.output_node().args))
    return text.replace("def forward(", f"def {FUNCTION}(", 1)


def _tensors(tree: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with the expression that reaches it."""
    if isinstance(tree, torch.Tensor):
        yield path, tree
    elif isinstance(tree, dict | list | tuple):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _tensors(item, f"{path}[{key!r}]")


def _arranged(tree: Any, outputs: list[torch.Tensor]) -> str:
    """An expression for `tree` over `results`, which are the tensors that this adds to `outputs`."""
    if isinstance(tree, torch.Tensor):
        outputs.append(tree)
        return f"results[{len(outputs) - 1}]"
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key!r}: {_arranged(item, outputs)}" for key, item in tree.items()) + "}"
    if isinstance(tree, Sequence) and not isinstance(tree, str):
        items = "".join(f"{_arranged(item, outputs)}, " for item in tree)
        return f"[{items}]" if isinstance(tree, list) else f"({items})"
    return repr(tree)

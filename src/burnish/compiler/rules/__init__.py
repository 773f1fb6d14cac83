"""Equivalent, cheaper forms of parts of a graph. The judge decides whether they are faster."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from burnish.codegen.step.layers import cached_attentions
from burnish.compiler.regions import Region, as_source
from burnish.compiler.rules.cones import RULES, Cone
from burnish.compiler.rules.match import Compute, Tensors
from burnish.compiler.rules.merge_products import merge_products
from burnish.compiler.rules.reading import read
from burnish.compiler.rules.search import search
from burnish.compiler.rules.terms import Term, evaluate
from burnish.core import inductor_api, torch_api
from burnish.core.graphs import value
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32


@dataclass(frozen=True)
class Form:
    """One way to compute a region."""

    steps: Sequence[str]
    compute: Compute


@dataclass(frozen=True)
class Rewrite:
    rule: str
    region: Region
    forms: Sequence[Form]
    """The most promising first."""

    def candidates(self) -> list[Candidate]:
        names = [self.rule, *(f"{self.rule} {rank}" for rank in range(2, len(self.forms) + 1))]
        return [Candidate(name, "rewrite", self._source(form)) for name, form in zip(names, self.forms, strict=True)]

    def _source(self, form: Form) -> str:
        inputs, outputs = self.region.inputs, self.region.outputs

        def forward(*tensors: object) -> tuple[object, ...]:
            results = form.compute(dict(zip(inputs, tensors, strict=True)))  # type: ignore[arg-type]
            return tuple(results[node] for node in outputs)

        graph = inductor_api.trace(forward, [value(node) for node in inputs])
        body = [node for node in graph.nodes if node.op == "call_function"]
        results = torch_api.tree_leaves(graph.output_node().args)
        return f"# {', '.join(form.steps)}\n" + as_source(graph.find_nodes(op="placeholder"), body, results)


def find_rewrites(graph: Graph, tf32: Tf32) -> list[Rewrite]:
    """Searched regions do not overlap each other. A merge may overlap one, and then yields to it.

    A step of decoding gets no merges: its template launches products together without copying their weights.
    """
    merges = (
        Rewrite("merge_products", Region(tuple(sorted(match.nodes)), tf32), [Form(["merge_products"], match.compute)])
        for match in map(merge_products, () if cached_attentions(graph) else graph.nodes)
        if match
    )
    return [*_searched(graph, tf32), *merges]


def _searched(graph: Graph, tf32: Tf32) -> Iterator[Rewrite]:
    """From the last node to the first, since steps move upstream."""
    taken: set[Node] = set()
    reading = functools.cache(read)
    for root in reversed(graph.nodes):
        rule = next((rule for rule in RULES if rule.starts_at(root)), None)
        if rule is None or root in taken or not root.users or not reading(root) or _has_its_storage_read(root):
            continue
        cone = Cone(root, rule, reading)
        if results := search(cone.term, cone.operands, tf32):
            nodes = cone.replaced_by([result.term for result in results])
            taken.update(nodes)
            forms = [Form(each.steps, functools.partial(_compute, root, each.term, cone.terms)) for each in results]
            yield Rewrite(rule.name, Region(tuple(nodes), tf32), forms)


def _has_its_storage_read(node: Node) -> bool:
    """`as_strided` of a slice can see what the slice leaves out."""
    views = (user for user in node.users if getattr(user.target, "is_view", False))
    return any("as_strided" in str(view.target) or _has_its_storage_read(view) for view in views)


def _compute(root: Node, term: Term, terms: Mapping[Node, Term], tensors: Tensors) -> Tensors:
    return {root: evaluate(term, {terms[node]: tensor for node, tensor in tensors.items()})}

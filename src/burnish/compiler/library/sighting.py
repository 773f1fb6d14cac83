"""What a reader found, as a region and a candidate."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from burnish.compiler.library.reading import require
from burnish.compiler.regions import Region
from burnish.core.graphs import shape, value
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32
from burnish.core.tensors import is_static
from burnish.core.torch_api import tree_leaves


@dataclass
class Call:
    """Source that calls an op. It uses the public function, so a saved plan keeps working."""

    op: str
    lines: list[str] = field(default_factory=list)
    results: dict[Node, str] = field(default_factory=dict)
    """An expression for each node that the call replaces for the rest of the graph."""
    operands: dict[str, Node] = field(default_factory=dict)
    bounds: dict[Node, int] = field(default_factory=dict)
    """For operands that hold indices, the size of what they index."""
    finite: list[Node] = field(default_factory=list)
    """Operands for which the op, or the plain form, does not say what a NaN gives."""
    copies_shared: bool = False
    """Whether it may have its own copies of the views, casts and masks that the rest of the graph reads too."""

    def name(self, node: Node | None) -> str:
        """What stands for an operand in the source."""
        if node is None:
            return "None"
        self.operands[node.name] = node
        return f"<{node.name}>"

    def gives(self, node: Node, expression: str) -> "Call":
        self.results[node] = f"{expression}.reshape({list(shape(node))}).to({value(node).dtype})"
        return self

    def gives_topk(self, node: Node, values: str, indices: str) -> "Call":
        for user in node.users:
            require(len(user.args) == 2 and user.args[1] in (0, 1))
            self.gives(user, indices if user.args[1] else values)
        return self

    def covered(self) -> set[Node]:
        """All between the operands and the results."""
        nodes, frontier = set(), list(self.results)
        while frontier:
            if (node := frontier.pop()) not in nodes and node.name not in self.operands:
                nodes.add(node)
                frontier += node.all_input_nodes
        return nodes


@dataclass(frozen=True)
class Sighting:
    region: Region
    call: Call

    @classmethod
    def of(cls, call: Call, tf32: Tf32) -> "Sighting":
        """The region is all between the operands and the results. Nothing else may need what is inside it."""
        nodes = call.covered()
        require(all(node.op == "call_function" for node in nodes))
        region = Region(tuple(sorted(nodes)), tf32, tuple(call.bounds.items()), tuple(call.finite))
        fakes = tree_leaves([node.meta.get("val") for node in (*region.inputs, *nodes)])
        require(all(is_static(each) and each.numel() for each in fakes))
        require(region.outputs and set(region.outputs) <= set(call.results))
        require(set(region.inputs) == set(call.operands.values()))
        return cls(region, call)

    def candidates(self) -> list[Candidate]:
        names: Mapping[str, str] = {node.name: f"in{index}" for index, node in enumerate(self.region.inputs)}
        results = "".join(f"{self.call.results[node]}, " for node in self.region.outputs)
        body = "".join(f"    {line}\n" for line in [*self.call.lines, f"return ({results.rstrip()})"])
        body = re.sub(r"<(\w+)>", lambda found: names[found[1]], body)
        source = f"import torch\n\nimport burnish.ops\n\n\ndef forward({', '.join(names.values())}):\n{body}"
        return [Candidate(f"burnish.ops.{self.call.op}", "rewrite", source)]

"""What the compiler needs of a family of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from burnish.core.device import Card
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

Choices = Sequence[Sequence[Node]]
"""Convex regions for one place in a graph, each in graph order. The later ones are tried if the first has no winner."""


@dataclass(frozen=True)
class Template:
    find: Callable[[Graph, set[Node]], list[Choices]]
    """The places that it can compute. It leaves the nodes in the set alone, and adds those of its first choices."""
    propose: Callable[[Sequence[Node], Tf32, Card], list[Candidate]]
    """The few kernels that are worth compiling for a region, best guess first."""

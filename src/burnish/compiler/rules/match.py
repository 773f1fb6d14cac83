"""What a rule with several outputs returns where it applies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

Tensors = Mapping[Node, torch.Tensor]
Compute = Callable[[Tensors], Tensors]
"""Plain PyTorch, from the values that some nodes read to the values that the rest of the graph reads of them."""


@dataclass(frozen=True)
class Match:
    nodes: Sequence[Node]
    """What the rewrite replaces."""
    compute: Compute

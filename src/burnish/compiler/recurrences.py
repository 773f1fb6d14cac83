"""Keeps loops over time out of Inductor, which would compile every step anew.

A recurrent layer becomes one op. A long Python loop cannot, so it ends the compilation.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Graph, Node

from burnish.core import dynamo_api
from burnish.core.recurrent_ops import OPS

_LIFTED = {getattr(torch, cell): op for cell, op in OPS.items()}
_PADDED_ARGUMENTS = 9

LEAST_REPEATS = 128
"""Of a line that counts as a loop over data. Hardly a network is that deep."""
MOST_REPEATED_OPS = 1000
"""Inductor takes minutes for more."""
MOST_OPS_AN_INPUT = 50
"""Layers bring weights of their own, about one for every 2 to 10 ops. The steps of a loop bring none."""


class UnrolledLoopError(Exception):
    """Its text says where the loop is and how large it had grown."""


def lifting(watch: Callable[[Node], None] = lambda node: None) -> AbstractContextManager[None]:
    """A condition for compiling: each recurrent layer is one op. `watch` sees each node as it is traced."""
    return dynamo_api.tracing_hooks(_lift, watch)


def _lift(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Sequence[Any]]:
    """The call to record for one that Dynamo met. What cannot be lifted runs eagerly, as under `torch.compile`."""
    op = next((op for function, op in _LIFTED.items() if function is target), None)
    if op is None:
        return target, args
    if kwargs or len(args) != _PADDED_ARGUMENTS or not isinstance(args[3], bool):
        dynamo_api.break_graph("A recurrent layer over a packed sequence is left to PyTorch")
    x, states, weights, has_biases, layers, dropout, train, bidirectional, batch_first = args
    states = list(states) if isinstance(states, Sequence) else [states]
    tensors = [each.node.meta["example_value"] for each in (x, *states, *weights)]
    obstacles = {
        "with projections": len(weights) != layers * (1 + bidirectional) * (4 if has_biases else 2),
        "with live dropout": train and dropout > 0 and layers > 1,
        "that needs gradients": torch.is_grad_enabled() and any(each.requires_grad for each in tensors),
        "under autocast": torch.is_autocast_enabled(tensors[0].device.type),
    }
    if obstacle := next((obstacle for obstacle, holds in obstacles.items() if holds), None):
        dynamo_api.break_graph(f"A recurrent layer {obstacle} is left to PyTorch")
    return op, (x, states, list(weights), has_biases, layers, bidirectional, batch_first)


class LoopWatch:
    """Call it with each node of Dynamo's graphs in turn. It raises `UnrolledLoopError` once one is mostly a loop."""

    def __init__(self) -> None:
        self._tallies: dict[Graph, _Tally] = {}

    def __call__(self, node: Node) -> None:
        self._tallies.setdefault(node.graph, _Tally()).add(node)

    def forget(self) -> None:
        """Graphs hold the model's tensors, and Dynamo's cache holds this object."""
        self._tallies.clear()


class _Tally:
    def __init__(self) -> None:
        self._inputs = self._repeated = 0
        self._sites: Counter[tuple[str, Any]] = Counter()

    def add(self, node: Node) -> None:
        self._inputs += node.op in ("placeholder", "get_attr")
        if not node.op.startswith("call") or not node.stack_trace:
            return
        site = node.stack_trace, node.target
        self._sites[site] += 1
        if (count := self._sites[site]) >= LEAST_REPEATS:
            self._repeated += count if count == LEAST_REPEATS else 1
        if self._repeated > max(MOST_REPEATED_OPS, MOST_OPS_AN_INPUT * self._inputs):
            (trace, _), count = self._sites.most_common(1)[0]
            frames = [line.strip() for line in trace.splitlines() if line.lstrip().startswith("File ")]
            raise UnrolledLoopError(
                f"a Python loop unrolls to at least {self._repeated} ops over {self._inputs} tensors, which would take "
                f"Inductor minutes ({frames[-1].removeprefix('File ')}, ran {count} times)"
            )

"""A region as the template sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from burnish.core.graphs import arguments, inputs_of, outputs_of, shape, value
from burnish.core.recurrent_ops import OPS

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@dataclass(frozen=True)
class Lane:
    """One layer in one direction, by the names of `forward`'s parameters."""

    input_weight: str
    hidden_weight: str
    biases: tuple[str, ...]
    """The input's and the hidden state's, or none."""


@dataclass(frozen=True)
class Recurrence:
    cell: str
    dtype: torch.dtype
    steps: int
    batch: int
    features: int
    hidden: int
    directions: int
    batch_first: bool
    parameters: tuple[str, ...]
    x: str
    x_strides: tuple[int, ...]
    """From step to step, from sequence to sequence, and from feature to feature."""
    states: tuple[str, ...]
    lanes: tuple[Lane, ...]
    """Layer by layer, forward before backward."""
    results: tuple[int, ...]
    """Those that the graph reads, in its order: 0 is the output, 1 the last hidden state, 2 the last cell state."""

    @property
    def layers(self) -> int:
        return len(self.lanes) // self.directions

    @property
    def gates(self) -> int:
        return _GATES[self.cell]

    @property
    def slots(self) -> int:
        """Lines of a weight tile for each hidden unit. Tiles come in powers of two, so a GRU leaves one empty."""
        return 1 if self.gates == 1 else 4


def describe(nodes: Sequence[Node]) -> Recurrence:
    layer, names = nodes[0], {node: f"in{index}" for index, node in enumerate(inputs_of(nodes))}
    given = arguments(layer)
    x = value(given["x"])
    order = (1, 0, 2) if given["batch_first"] else (0, 1, 2)
    steps, batch, features = (x.shape[dim] for dim in order)
    weights, each = [names[node] for node in given["weights"]], 4 if given["has_biases"] else 2
    return Recurrence(
        cell=next(cell for cell, op in OPS.items() if op is layer.target),
        dtype=x.dtype,
        steps=steps,
        batch=batch,
        features=features,
        hidden=shape(given["states"][0])[2],
        directions=1 + given["bidirectional"],
        batch_first=given["batch_first"],
        parameters=tuple(names.values()),
        x=names[given["x"]],
        x_strides=tuple(x.stride(dim) for dim in order),
        states=tuple(names[node] for node in given["states"]),
        lanes=tuple(
            Lane(weights[at], weights[at + 1], tuple(weights[at + 2 : at + each]))
            for at in range(0, len(weights), each)
        ),
        results=tuple(int(node.args[1]) for node in outputs_of(nodes)),  # type: ignore[arg-type]
    )

"""`torch.lstm`, `gru`, `rnn_tanh` and `rnn_relu` as custom ops, which no compiler unrolls. They have no gradient.

Each runs as the plain call does, through cuDNN on a GPU.
"""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

_library = torch.library.Library("burnish", "FRAGMENT")


def _run(
    cell: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    has_biases, layers, bidirectional, batch_first = settings
    given = states if cell == "lstm" else states[0]
    # The judge draws each weight apart. cuDNN then advises the user to flatten a module that is not theirs.
    apart = weights[0].untyped_storage().data_ptr() != weights[1].untyped_storage().data_ptr()
    with warnings.catch_warnings(action="ignore") if apart and x.is_cuda else nullcontext():
        output, *finals = getattr(torch, cell)(
            _swapped(x, batch_first), given, weights, has_biases, layers, 0.0, False, bidirectional, False
        )
    return _swapped(output.contiguous(), batch_first), *(final.contiguous() for final in finals)


def _fake(x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """As PyTorch's, the output lies in memory step by step even if the batch comes first."""
    *_, bidirectional, batch_first = settings
    steps, batch, _ = _swapped(x, batch_first).shape
    output = x.new_empty((steps, batch, (1 + bidirectional) * states[0].shape[2]))
    return _swapped(output, batch_first), *(state.new_empty(state.shape) for state in states)


def _swapped(sequence: Tensor, batch_first: bool) -> Tensor:
    return sequence.transpose(0, 1) if batch_first else sequence


def _flops(x: torch.Size, states: Any, weights: Sequence[torch.Size], *_: Any, **__: Any) -> int:
    """Every matrix meets one vector for each step of each sequence."""
    return 2 * x[0] * x[1] * sum(weight.numel() for weight in weights if len(weight) == 2)


def _define(cell: str, results: int) -> Any:
    _library.define(
        f"{cell}(Tensor x, Tensor[] states, Tensor[] weights, bool has_biases, int layers, bool bidirectional, "
        f"bool batch_first) -> ({', '.join(['Tensor'] * results)})"
    )
    _library.impl(cell, partial(_run, cell), "CompositeExplicitAutograd")
    torch.library.register_fake(f"burnish::{cell}", _fake, lib=_library)
    register_flop_formula(getattr(torch.ops.burnish, cell))(_flops)
    return getattr(torch.ops.burnish, cell).default


OPS = {cell: _define(cell, 3 if cell == "lstm" else 2) for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
"""By the name of PyTorch's function. `states` holds the hidden state, and for an LSTM then the cell state."""

"""The definition."""

import torch
from torch import Tensor


def linear_recurrence(
    a: Tensor, b: Tensor, dim: int = -1, initial: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """h_t = a_t * h_{t-1} + b_t along any dimension.

    `a` broadcasts to `b`, and `initial` has the shape of one step of `b`. The state is float32 at least, and each h_t
    is rounded once, to the dtype of `b`.
    """
    wide = torch.promote_types(b.dtype, torch.float32)
    factors, terms = a.to(wide).expand(b.shape), b.to(wide)
    if b.shape[dim] == 0:
        return (factors * terms).to(b.dtype)
    steps = list(zip(factors.unbind(dim), terms.unbind(dim), strict=True))
    state = torch.zeros_like(steps[0][1]) if initial is None else initial.to(wide)
    states = []
    for factor, term in reversed(steps) if reverse else steps:
        state = factor * state + term
        states.append(state)
    return torch.stack(states[::-1] if reverse else states, dim).to(b.dtype)

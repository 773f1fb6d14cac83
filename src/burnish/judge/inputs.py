"""Input distributions, each chosen to expose a kind of fault that the others would let through."""

import math
from collections.abc import Callable, Container, Iterable, Sequence

import torch

from burnish.core.nouns import Problem
from burnish.core.tensors import TensorSpec

DRAWN_INTEGERS = 4
"""Integers are drawn below this, unless their bound is known. An index out of range would end the CUDA context."""

Shaper = Callable[[torch.Tensor, torch.Generator], torch.Tensor]
"""Turns standard normal values into another distribution, in place."""


def _spread(shape: Sequence[int], like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Factors at three levels, as far apart as leaves room in the dtype for a product of four.

    With a continuous spread one element would dominate the result, and its error would be a matter of luck.
    """
    octaves = 1.5 if like.dtype is torch.float16 else 8
    return like.new_empty(shape).random_(0, 3, generator=generator).mul_(-octaves).exp2_()


def _uneven_lines(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    for dim in range(values.dim())[-2:]:
        values *= _spread([size if index == dim else 1 for index, size in enumerate(values.shape)], values, generator)
    return values


def _damped(matrix: torch.Tensor) -> torch.Tensor:
    """Its longest row is about as long as PyTorch initializes a recurrent layer's."""
    longest = torch.linalg.vector_norm(matrix, dim=-1, dtype=torch.float32).max()
    return matrix.mul_(0.6 / longest.clamp(min=1e-3))


def _planted(special: float) -> Shaper:
    def plant(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        # One value, and none in a small tensor, from which it would reach every output and hide all else.
        if values.numel() >= 256:
            place = torch.randint(values.numel(), (1,), generator=generator, device=values.device)
            values.view(-1).index_fill_(0, place, special)
        return values

    return plant


DISTRIBUTIONS: dict[str, Shaper] = {
    "normal": lambda values, _: values,
    "small": lambda values, _: values.mul_(0.05),  # keeps long sums out of an activation's flat tails
    "positive": lambda values, generator: values.uniform_(generator=generator),  # rounding bias adds up
    "tied": lambda values, _: values.round_(),  # exact zeros and equal values
    "uneven rows and columns": _uneven_lines,
    "uneven elements": lambda values, generator: values.mul_(_spread(values.shape, values, generator)),
    "NaN": _planted(math.nan),
    "infinite": _planted(math.inf),
}


def draw_for(problem: Problem, distribution: str, device: torch.device, seed: int = 0) -> list[torch.Tensor]:
    """A problem's inputs, within the limits that it sets."""
    limits = problem.finite_inputs, problem.damped_inputs, problem.index_bounds
    return draw(problem.inputs, distribution, device, seed, *limits)


def draw(
    specs: Sequence[TensorSpec],
    distribution: str,
    device: torch.device,
    seed: int = 0,
    finite: Container[int] = (),
    damped: Container[int] = (),
    bounds: Iterable[tuple[int, int]] = (),
) -> list[torch.Tensor]:
    """Tensors in exactly the layouts of `specs`. The global random state is not used."""
    generator = torch.Generator(device).manual_seed(seed)
    tensors, ends = [], dict(bounds)
    for index, spec in enumerate(specs):
        values = torch.empty(spec.distinct_shape, dtype=spec.dtype, device=device)
        if spec.dtype.is_floating_point:
            values = DISTRIBUTIONS[distribution](values.normal_(generator=generator), generator)
            values = values.nan_to_num_(0, 0, 0) if index in finite else values
            values = _damped(values) if index in damped else values
        else:
            values.random_(0, 2 if spec.dtype is torch.bool else ends.get(index, DRAWN_INTEGERS), generator=generator)
        tensors.append(spec.holding(values))
    return tensors


def perturbed(weight: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Another plausible value for a weight. All ones and all zeros, which hide faults, do not stay so."""
    size = float(torch.linalg.vector_norm(weight, dtype=torch.promote_types(weight.dtype, torch.float32)))
    typical = size / math.sqrt(max(weight.numel(), 1)) or 0.1
    return torch.empty_like(weight).normal_(0, 0.2 * typical, generator=generator).add_(weight)


def varied(example: torch.Tensor, generator: torch.Generator, least: float = 0.25) -> torch.Tensor:
    """Another input for a whole model: each element moves part of the way to zero, but for a mask's huge values.

    So probabilities and indices stay in range. Out of range they could trip an assertion on the device, which would
    end the user's CUDA context. Wilder inputs are for regions, which run in a worker.
    """
    factors = torch.empty_like(example).uniform_(least, 1, generator=generator)
    huge = torch.finfo(example.dtype).max / 2
    return factors.masked_fill_(example >= huge, 1).masked_fill_(example <= -huge, 1).mul_(example)


def nudged(example: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Moved by some ulps of bf16, so that roundings fall anew and sizes stay.

    Whole numbers stay too. With `(1 - mask) * -10000`, a 1 that moved would drown the scores that it is added to.
    """
    return varied(example, generator, least=15 / 16).where(example.frac() != 0, example)

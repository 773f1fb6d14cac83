"""What an op declares. Its registration, tests, benchmark rows and line in the docs all follow from that."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.tensors import TensorSpec

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Kernel:
    """One algorithm with fixed settings. Each function takes all of the reference's arguments, in order.

    It sees only checked arguments, none of them empty, and returns new contiguous tensors.
    """

    name: str
    forward: Callable[..., Sequence[Tensor]]
    """Takes `saves` first. Gives the outputs, and if `saves` then the tensors that `saved` describes."""
    backward: Callable[..., Sequence[Tensor | None]]
    """Takes the outputs' gradients and the kept tensors first. Gives a gradient, or None, for each tensor parameter."""
    saved: Callable[..., Sequence[Tensor]] = lambda *_: ()
    """Allocates what the forward leaves for the backward."""
    declines: Callable[..., str | None] = lambda *_: None
    """Why it cannot take these arguments, judged by their shapes and dtypes alone."""


@dataclass(frozen=True)
class Sampler:
    """Draws a case's tensors, without the global random state."""

    generator: torch.Generator

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.generator.device).to(dtype)

    def uniform(self, low: float, high: float, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, device=self.generator.device).uniform_(low, high, generator=self.generator).to(dtype)


@dataclass(frozen=True)
class Case:
    draw: Callable[[Sampler], dict[str, Any]]
    """The reference's arguments by name. Those left out take their defaults."""
    size: Literal["small", "model"] = "small"
    """A small case suits Triton's interpreter and a CPU. One of a model's size is for a GPU."""
    batched: tuple[str, ...] = ()
    """Arguments that a test repeats along their first dimension, until the first has over 2^31 elements."""


@dataclass(frozen=True)
class Peer:
    """Another library's version of an op, which is timed beside it on a GPU."""

    package: str
    """As it is imported."""
    load: Callable[[], Callable[..., Any]]
    """Imports it, and gives a function that is called as the reference is."""


def memory_bound(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """The cost of an op without matrix products. A backward reads the inputs again, and moves every gradient."""
    read, written = (
        sum(TensorSpec.of(each).nbytes for each in group if isinstance(each, Tensor)) for group in (args, outputs)
    )
    return Cost(3 * read + 2 * written if backward else read + written, 0, outputs[0].dtype)


@dataclass(frozen=True, eq=False)
class Op:
    """`check`, `outputs` and `choose` take all of the reference's arguments, in order."""

    reference: Callable[..., Any]
    """The definition, in plain PyTorch. It gives the op its name, schema and summary, and takes a tensor first."""
    check: Callable[..., None]
    """Raises BurnishError for arguments that make no sense."""
    outputs: Callable[..., Sequence[Tensor]]
    """Allocates them, contiguous."""
    kernels: Sequence[Kernel]
    choose: Callable[..., Kernel]
    """The shipped choice among them, by shapes and dtypes alone."""
    cases: Mapping[str, Case]
    cost: Callable[[Sequence[Any], Sequence[Tensor], bool], Cost]
    """From the arguments and outputs: of the forward, or of the forward and backward together."""
    peers: Sequence[Peer] = ()
    dtypes: Sequence[torch.dtype] = FLOATS
    """That the kernels take."""
    differentiable_outputs: int = 1
    """How many outputs, from the first on, carry a gradient."""
    keeps_outputs: bool = False
    """Whether a kernel's backward gets the outputs, ahead of what its forward saved."""
    autocast: Sequence[str] = ()
    """Arguments that autocast narrows. All others keep their dtypes."""
    compilable: bool = True
    """False if the reference loops over a sequence, which `torch.compile` would unroll."""
    cards: Sequence[str] = ()
    """On which its GPU tests have passed."""
    signature: inspect.Signature = field(init=False)
    output_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "signature", inspect.signature(self.reference))
        object.__setattr__(self, "output_count", len(get_args(self.signature.return_annotation)) or 1)

    @property
    def name(self) -> str:
        return self.reference.__name__

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.reference) or "").partition("\n")[0]

    def arguments(self, case: str, device: torch.device) -> tuple[Any, ...]:
        """All of the reference's arguments for a case, the same on every call."""
        bound = self.signature.bind(**self.cases[case].draw(Sampler(torch.Generator(device).manual_seed(0))))
        bound.apply_defaults()
        return bound.args


def as_tuple(result: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def is_float(item: object) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()

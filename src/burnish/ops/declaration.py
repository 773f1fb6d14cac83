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
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    """Takes the outputs' gradients and the kept tensors first. Gives the gradients of the arguments that get one, in
    order, with any number of None among them. Either all of an op's kernels have it, or none."""
    saved: Callable[..., Sequence[Tensor]] = lambda *_: ()
    """Allocates what the forward leaves for the backward."""
    declines: Callable[..., str | None] = lambda *_: None
    """Why it cannot take these arguments, judged by their shapes and dtypes alone."""


@dataclass(frozen=True)
class Sampler:
    """Draws a case's tensors, without the global random state."""

    generator: torch.Generator
    device: torch.device
    """Where every tensor of a case belongs. It may be `meta`, so no shape may depend on drawn values."""

    @classmethod
    def seeded(cls, seed: int, device: torch.device) -> "Sampler":
        return cls(torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed), device)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).to(dtype)

    def uniform(self, low: float, high: float, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator).to(dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """`high` is left out."""
        return torch.randint(low, high, shape, generator=self.generator, device=self.device, dtype=dtype)


@dataclass(frozen=True)
class Case:
    draw: Callable[[Sampler], dict[str, Any]]
    """The reference's arguments by name. Those left out take their defaults."""
    size: Literal["small", "model", "beyond"] = "small"
    """A small case suits Triton's interpreter and a CPU. One of a model's size is for a GPU. One beyond the op's
    limits is never run: the kernels must decline it."""
    batched: tuple[str, ...] = ()
    """Arguments that a test repeats along their first dimension, until the largest has over 2^31 elements."""


@dataclass(frozen=True)
class Peer:
    """Another library's version of an op, which is timed beside it on a GPU."""

    package: str
    """As it is imported."""
    load: Callable[[], Callable[..., Any]]
    """Imports it, and gives a function that is called as the reference is."""
    label: str = ""
    """Its name, where that of the package would not do."""

    @property
    def name(self) -> str:
        return self.label or self.package


def fresh_compiler() -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`torch.compile` for a peer. Without the reset, the cases would use up Dynamo's recompilations and run eagerly."""
    torch.compiler.reset()
    return lambda function: torch.compile(function, fullgraph=True, dynamic=False)


@dataclass(frozen=True)
class Lossy:
    """Marks an op whose reference itself approximates something. Kernels are still judged against the reference."""

    how: str
    """In a few words."""
    exact: Callable[..., Any]
    """What is approximated. It is called as the reference is, in float64, and its first output is compared."""


def moved_bytes(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> int:
    """A backward reads the inputs again, and moves every gradient."""
    read, written = (
        sum(TensorSpec.of(each).nbytes for each in group if isinstance(each, Tensor)) for group in (args, outputs)
    )
    return 3 * read + 2 * written if backward else read + written


def memory_bound(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """The cost of an op without matrix products."""
    return Cost(moved_bytes(args, outputs, backward), 0, outputs[0].dtype)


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
    """That the kernels take. Small cases must show each."""
    typed: Sequence[str] = ()
    """The arguments that `dtypes` speaks of, if not all that are floating-point."""
    differentiable_outputs: int = 1
    """How many outputs, from the first on, carry a gradient. Without a backward, using one of those is an error."""
    no_gradient: Sequence[str] = ()
    """Floating-point arguments that count as constants."""
    costly_gradient: str = ""
    """An argument whose gradient is left out when it needs none. A kernel's backward then gets `spares=True`."""
    keeps_outputs: bool = False
    """Whether a kernel's backward gets the outputs, ahead of what its forward saved."""
    autocast: Sequence[str] = ()
    """Arguments that autocast narrows. All others keep their dtypes."""
    compilable: bool = True
    """False if the reference loops over a sequence, which `torch.compile` would unroll."""
    canonical: Callable[[Sequence[Any], Sequence[Tensor]], Sequence[Tensor]] = lambda args, outputs: outputs
    """From the arguments and outputs, what is compared in place of each output: ties make indices ambiguous."""
    cancelling: Sequence[str] = ()
    """Arguments whose gradients have lines that nearly cancel. They are judged as `Problem.cancelling` says."""
    lossy: Lossy | None = None
    gradients: Callable[..., Sequence[Tensor | None]] | None = None
    """Replaces the registered backward by one that can be differentiated. Takes the outputs' gradients, which arguments
    need one, and the kernel that was asked for, ahead of the arguments. Gives a gradient or None for each argument."""
    ragged: str = ""
    """The argument by which the sequences of a batch differ in length. A small case must give it."""
    deterministic: bool = True
    """Whether the kernels' outputs and gradients repeat bit for bit."""
    limits: str = ""
    """The sizes that the kernels take, in words. A case beyond them must show that others are declined."""
    cards: Sequence[str] = ()
    """On which its shipped kernels have matched the reference."""
    signature: inspect.Signature = field(init=False)
    names: tuple[str, ...] = field(init=False)
    """Of the arguments."""
    output_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "signature", inspect.signature(self.reference))
        object.__setattr__(self, "names", tuple(self.signature.parameters))
        object.__setattr__(self, "output_count", len(get_args(self.signature.return_annotation)) or 1)

    @property
    def name(self) -> str:
        return self.reference.__name__

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.reference) or "").partition("\n")[0]

    @property
    def has_backward(self) -> bool:
        return self.kernels[0].backward is not None

    def kept(self, results: Sequence[Tensor]) -> list[Tensor]:
        """What a backward gets of a forward's results."""
        return list(results[0 if self.keeps_outputs else self.output_count :])

    def named(self, args: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=True))

    def learning(self, args: Sequence[Any], spares: bool = False) -> list[int]:
        """The places of the arguments that get a gradient."""
        given = enumerate(self.named(args).items())
        constant = [*self.no_gradient, self.costly_gradient] if spares else self.no_gradient
        return [place for place, (name, each) in given if is_float(each) and name not in constant]

    def typed_tensors(self, args: Sequence[Any]) -> dict[str, Tensor]:
        given = self.named(args).items()
        return {name: each for name, each in given if is_float(each) and (name in self.typed or not self.typed)}

    def arguments(self, case: str, device: torch.device) -> tuple[Any, ...]:
        """All of the reference's arguments for a case, the same on every call."""
        return self.bound(self.cases[case].draw(Sampler.seeded(0, device)))

    def bound(self, named: Mapping[str, Any]) -> tuple[Any, ...]:
        """All of the reference's arguments in order, from some by name."""
        bound = self.signature.bind(**named)
        bound.apply_defaults()
        return bound.args


def as_tuple(result: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def replaced(args: Sequence[Any], places: Sequence[int], items: Sequence[Any]) -> list[Any]:
    new = dict(zip(places, items, strict=True))
    return [new.get(place, each) for place, each in enumerate(args)]


def is_float(item: object) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()

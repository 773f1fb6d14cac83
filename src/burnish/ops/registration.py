"""Makes a declaration a pair of `torch.library` ops, forward and backward, with fakes, autograd, autocast and vmap.

Both take the reference's arguments and then the name of a kernel, so that tests and benchmarks go the way of a user's
call. No compiler looks inside them.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.core.torch_api import is_any_autocast_enabled, vjp_inside_op
from burnish.ops.declaration import Kernel, Op, as_tuple, is_float, replaced
from burnish.ops.dispatch import AUTO, select
from burnish.ops.plain_calls import PlainCalls, are_plain

_library = torch.library.Library("burnish", "FRAGMENT")

_MOST_CHOICES = 512  # that an op remembers. A growing cache of keys brings a new shape at every step
_AS_IT_IS = nullcontext()

OPS: dict[str, "Registered"] = {}


class Registered:
    """An op that can be called, with all of its reference's arguments in order. It gives a list of outputs."""

    def __init__(self, op: Op) -> None:
        self.op = op
        # Without defaults, since the dispatcher would leave out the trailing arguments that equal theirs.
        inferred = torch.library.infer_schema(op.reference, mutates_args=())
        parameters = re.sub(r"=[^,]*", "", inferred[1 : inferred.index(") ->")])
        self.forward = _define(op, op.name, f"{parameters}, str kernel, bool saves", _forward, _fake_forward)
        extended = f"Tensor[] grads, Tensor[] kept, {parameters}, str kernel, bool spares"
        self.backward = _define(op, f"{op.name}_backward", extended, _backward, _fake_backward)
        torch.library.register_autograd(self.forward, self._differentiate, setup_context=self._keep, lib=_library)
        torch.library.register_autograd(self.backward, self._refuse, lib=_library)
        torch.library.register_vmap(self.forward, self._map, lib=_library)
        self._plain, self._function = PlainCalls(self.forward), self._autograd_function()
        self._choices: dict[tuple[Hashable, str], Kernel | None] = {}
        self._narrowed = [name in op.autocast for name in op.names]

    def __call__(self, *args: Any, kernel: str = AUTO) -> list[Tensor]:
        is_compiling = torch.compiler.is_compiling()
        if self.op.autocast and (is_compiling or is_any_autocast_enabled()):
            args = tuple(_autocast(each) if cast else each for each, cast in zip(args, self._narrowed, strict=True))
        saves = torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in args)
        if is_compiling or (signature := self._plain.signature(args)) is None:
            results = self.forward(*args, kernel, saves)
        elif saves:
            results = self._function.apply(*args, kernel, True)
        else:
            with _running_on(args[0].device):
                results = _run(self.op, self._chosen(signature, kernel, args), False, args)
        return list(results[: self.op.output_count])

    def _chosen(self, signature: Hashable, asked: str, args: Sequence[Any]) -> Kernel | None:
        """Checking and choosing take longer than a launch, and a model makes the same calls again and again."""
        try:
            return self._choices[signature, asked]
        except KeyError:
            pass
        _check(self.op, args)
        if len(self._choices) >= _MOST_CHOICES:
            self._choices.clear()
        kernel = self._choices[signature, asked] = select(self.op, asked, args, warn=True)
        return kernel

    def _autograd_function(self) -> Any:
        """What the registered op does, without the dispatcher."""

        def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
            self._keep(ctx, inputs, results := _forward(self.op, *inputs))
            return tuple(results)

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            return self._differentiate(ctx, grads)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(f"burnish_{self.op.name}_", (torch.autograd.Function,), methods)

    def _map(self, info: Any, dims: Sequence[int | None], *given: Any) -> tuple[list[Tensor], list[int]]:
        """One call for each entry, so that any argument may be mapped, weights included."""
        *args, kernel, _ = given

        def entry(index: int) -> list[Any]:
            pairs = zip(args, dims, strict=False)
            return [each.select(dim, index) if isinstance(dim, int) else each for each, dim in pairs]

        results = [self(*entry(index), kernel=kernel) for index in range(info.batch_size)]
        if not results:
            raise BurnishError(f"{self.op.name} cannot be mapped over an empty dimension.")
        return [torch.stack(each) for each in zip(*results, strict=True)], [0] * self.op.output_count

    def _keep(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        *args, ctx.kernel, ctx.saves = inputs
        ctx.constants = [None if isinstance(each, Tensor) else each for each in args]
        ctx.layouts = [(each.shape, each.dtype) for each in output[: self.op.differentiable_outputs]]
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in args), *self.op.kept(output))
        ctx.mark_non_differentiable(*output[self.op.differentiable_outputs :])
        ctx.set_materialize_grads(False)  # or every saved tensor would get a gradient of zeros

    def _differentiate(self, ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        args = [constant if each is None else each for constant, each in zip(ctx.constants, tensors, strict=False)]
        if self.op.gradients:
            return *self.op.gradients(grads, ctx.needs_input_grad[: len(args)], ctx.kernel, *args), None, None
        # A graph that was traced without gradients may still be differentiated.
        kept = list(tensors[len(args) :]) if ctx.saves else self.op.kept(self.forward(*args, ctx.kernel, True))
        given = [
            tensors[0].new_zeros(shape, dtype=dtype) if grad is None else grad
            for grad, (shape, dtype) in zip(grads, ctx.layouts, strict=False)
        ]
        spares = not self.op.named(ctx.needs_input_grad[: len(args)]).get(self.op.costly_gradient, True)
        is_plain = not torch.is_grad_enabled() and self._plain.signature(args) and are_plain([*given, *kept])
        found = (partial(_backward, self.op) if is_plain else self.backward)(given, kept, *args, ctx.kernel, spares)
        return *replaced([None] * len(args), self.op.learning(args, spares), found), None, None

    def _refuse(self, *_: Any) -> None:
        raise BurnishError(f"{self.op.name} has no second derivative.")


def register(op: Op) -> Registered:
    OPS[op.name] = Registered(op)
    return OPS[op.name]


def _define(op: Op, name: str, parameters: str, real: Any, fake: Any) -> Any:
    _library.define(f"{name}({parameters}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, partial(real, op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"burnish::{name}", partial(fake, op), lib=_library)
    return getattr(torch.ops.burnish, name).default


def _forward(op: Op, *given: Any) -> list[Tensor]:
    *args, asked, saves = given
    _check(op, args)
    with _running_on(args[0].device):
        return _run(op, select(op, asked, args, warn=True), saves, args)


def _run(op: Op, kernel: Kernel | None, saves: bool, args: Sequence[Any]) -> list[Tensor]:
    if kernel:
        return list(kernel.forward(saves, *args))
    return [_fresh(each) for each in as_tuple(op.reference(*args))]


def _fake_forward(op: Op, *given: Any) -> list[Tensor]:
    *args, asked, saves = given
    _check(op, args)
    kernel = select(op, asked, args) if saves else None
    return [*op.outputs(*args), *(kernel.saved(*args) if kernel else ())]


def _backward(op: Op, grads: Sequence[Tensor], kept: Sequence[Tensor], *given: Any) -> list[Tensor]:
    """The gradient of each argument that gets one. With no kernel, the reference runs again and is differentiated."""
    *args, asked, spares = given
    if not op.has_backward:  # raised here and not while tracing, since a compiled backward may never run
        raise BurnishError(f"{op.name} has no backward. Detach its inputs or its output.")
    places = op.learning(args, spares)

    def reference(*floats: Tensor) -> tuple[Tensor, ...]:
        return as_tuple(op.reference(*replaced(args, places, floats)))[: op.differentiable_outputs]

    with _running_on(args[0].device):
        if (kernel := select(op, asked, args)) and kernel.backward:
            backward = partial(kernel.backward, spares=True) if spares else kernel.backward
            return [each for each in backward(grads, kept, *args) if each is not None]
        return [_fresh(each) for each in vjp_inside_op(reference, [args[at] for at in places], tuple(grads))]


def _fake_backward(op: Op, grads: Sequence[Tensor], kept: Sequence[Tensor], *given: Any) -> list[Tensor]:
    return [given[place].new_empty(given[place].shape) for place in op.learning(given[:-2], given[-1])]


def _check(op: Op, args: Sequence[Any]) -> None:
    names, device = op.names, args[0].device
    try:
        for name, each in zip(names, args, strict=True):
            if isinstance(each, Tensor) and each.device != device:
                raise BurnishError(f"{name} is on {each.device} and {names[0]} on {device}. Move one of them.")
        op.check(*args)
    except BurnishError as error:
        raise BurnishError(f"{op.name}: {error}") from None


def _fresh(tensor: Tensor) -> Tensor:
    """An op's results may not share memory with its inputs, and must have the strides that its fake promised."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _autocast(item: Any) -> Any:
    is_eligible = is_float(item) and item.dtype is not torch.float64 and item.device.type != "meta"
    if is_eligible and torch.is_autocast_enabled(item.device.type):
        return item.to(torch.get_autocast_dtype(item.device.type))
    return item


def _running_on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are. Autocast must not reach inside a reference."""
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return _without_autocast(device)
    is_elsewhere = kind == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_elsewhere else _AS_IT_IS


@contextmanager
def _without_autocast(device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, enabled=False), _running_on(device):
        yield

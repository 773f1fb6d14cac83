"""A whole model with its example call, run many times and left as it was found."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy
import torch
from torch.nn import Module, Parameter

from burnish.core.errors import BurnishError, blame
from burnish.core.task import Model
from burnish.core.torch_api import Interceptor, has_fixed_address, tree_leaves, tree_map
from burnish.judge.float64 import RecordDraws
from burnish.judge.gradients import Backward
from burnish.judge.state import Attributes, Journal, RandomState
from burnish.judge.timing import Timer

Call = tuple[tuple[Any, ...], dict[str, Any]]

_SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_DEEPEST_OUTPUT = 4  # objects within objects, as in a key-value cache


class Workload:
    """Use it as a context manager, with gradients off. `run` takes the model itself or anything that stands for it.

    With `train`, a run is the forward and the backward, and the gradients count as outputs.
    """

    def __init__(self, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any], train: bool = False) -> None:
        self.model, self.train = model, train
        self._backward = Backward()
        self.call: Call = (tuple(args), dict(kwargs))
        owners = [getattr(model, "__self__", model), *tree_leaves(self.call)]
        self._modules = [module for owner in owners if isinstance(owner, Module) for module in owner.modules()]
        self._owned = [
            tensor for module in self._modules for tensor in (*module.parameters(False), *module.buffers(False))
        ]
        if any(torch.nn.parameter.is_lazy(tensor) for tensor in self._owned):
            raise BurnishError("The model has lazy parameters that are not made yet. Call it once, then optimize it.")
        self.device = device_of([*self._owned, *tree_leaves(self.call)])
        residents = {id(part): part for leaf in tree_leaves(self.call) for part in _resident_parts(leaf)}
        self._residents = set(residents)
        items = (item for item in (*args, *kwargs.values()) if id(item) not in residents)
        self._is_flat = all(isinstance(item, (torch.Tensor, *_SCALARS)) for item in items)
        self._journal, self._random = Journal(), RandomState(self.device)
        self._attributes = Attributes([*self._modules, *residents.values()])
        self.is_random = False
        self.state: list[torch.Tensor] = []
        """The tensors that the model reads besides its inputs."""

    def __enter__(self) -> "Workload":
        record = RecordDraws()
        try:
            with intercepted(self._journal, record):
                self._forward(self.model, self.call)
        except Exception as error:
            raise BurnishError(
                f"The model fails on its inputs before any optimization: {blame(error)}. Make it run in plain PyTorch."
            ) from error
        finally:
            self.reset()
        given = {id(leaf) for leaf in tree_leaves(self.call) if not isinstance(leaf, Parameter)}
        tensors = {id(tensor): tensor for tensor in self._owned} | self._journal.found
        self.state = [tensor for key, tensor in tensors.items() if key not in given]
        self.is_random = record.saw_randomness
        if self.train:
            self._try_backward()
        return self

    def _try_backward(self) -> None:
        try:
            self.run(self.model)
        except BurnishError:
            raise
        except Exception as error:
            raise BurnishError(f"The model's backward fails before any optimization: {blame(error)}.") from error
        finally:
            self.reset()

    def __exit__(self, *_: object) -> None:
        self.reset()

    def reset(self) -> None:
        self._backward.settle()
        self._journal.undo()
        self._attributes.undo()
        self._random.undo()
        torch.clear_autocast_cache()  # it would keep casts of weights that were swapped in

    def run(self, model: Model, call: Call | None = None) -> Any:
        outputs = self._forward(model, call or self.call)
        if not self.train:
            return outputs
        return outputs, self._backward(tensors_in(outputs), self.sources(call or self.call))

    def without_backward(self) -> "Workload":
        twin = copy.copy(self)
        twin.train = False
        return twin

    def _forward(self, model: Model, call: Call) -> Any:
        args, kwargs = call if self._is_flat else tree_map(self._own_copy, call)
        if not self.train:
            return model(*args, **kwargs)
        with torch.enable_grad():
            return model(*args, **kwargs)

    def _own_copy(self, leaf: Any) -> Any:
        return leaf if id(leaf) in self._residents else own_copy(leaf)

    def sources(self, call: Call) -> list[torch.Tensor]:
        """What a run with `train` gives gradients for."""
        return [leaf for leaf in (*self.state, *tree_leaves(call)) if getattr(leaf, "requires_grad", False)]

    def race(self, models: Mapping[str, Model], seconds: float) -> dict[str, list[float]]:
        calls = {name: partial(self.run, model) for name, model in models.items()}
        return Timer(self.device).race(calls, seconds, reset=self.reset)


@contextmanager
def intercepted(*modes: Interceptor) -> Iterator[None]:
    """Parts that the model compiles itself run eagerly inside. Dynamo would otherwise give up on them for good."""
    with ExitStack() as stack:
        for mode in modes:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(mode)
        yield


def own_copy(leaf: Any) -> Any:
    """A call may change an object that it is given, such as a cache. Tensors are covered by the journal."""
    if isinstance(leaf, (torch.Tensor, *_SCALARS)) or callable(leaf):
        return leaf
    try:
        return copy.deepcopy(leaf)
    except (TypeError, RuntimeError):
        return leaf


def _resident_parts(leaf: Any) -> list[Any]:
    """An object with those inside it, if it holds a tensor that is marked to stay where it is, as a static cache does.

    A copy would be timed with the call, and no CUDA graph could follow it. So it is put back after each run instead.
    """
    parts, tensors, frontier = [], [], [leaf]
    for _ in range(_DEEPEST_OUTPUT):
        owners = [each for each in frontier if hasattr(each, "__dict__") and not callable(each)]
        owners = [each for each in owners if not isinstance(each, torch.Tensor)]
        frontier = tree_leaves([vars(each) for each in owners])
        parts += owners
        tensors += [each for each in frontier if isinstance(each, torch.Tensor) and not isinstance(each, Parameter)]
    return parts if any(map(has_fixed_address, tensors)) else []


def tensors_in(output: Any, depth: int = 0) -> list[torch.Tensor]:
    tensors = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf if leaf.layout == torch.strided else leaf.to_dense())
        elif isinstance(leaf, bool | int | float | numpy.ndarray):
            tensors.append(torch.tensor(leaf))
        elif hasattr(leaf, "__dict__") and not callable(leaf) and depth < _DEEPEST_OUTPUT:
            tensors += tensors_in(dict(sorted(vars(leaf).items())), depth + 1)
    return tensors


def device_of(leaves: Sequence[Any]) -> torch.device:
    devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise BurnishError(f"The model and its inputs are on {names}. Put them on the CPU or on one NVIDIA GPU.")
    return devices.pop() if devices else torch.device("cpu")

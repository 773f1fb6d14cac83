"""A whole model with its example call, run many times and left as it was found."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch.nn import Module, Parameter

from burnish.core.errors import BurnishError, blame, summarize
from burnish.core.task import Model
from burnish.core.torch_api import Interceptor, tree_leaves, tree_map
from burnish.judge.float64 import Float64, RecordDraws, widen
from burnish.judge.inputs import perturbed, varied
from burnish.judge.state import Attributes, Journal, RandomState, swapped
from burnish.judge.timing import Timer
from burnish.judge.tolerance import Comparison, compare

_Call = tuple[tuple[Any, ...], dict[str, Any]]

_SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_DEEPEST_OUTPUT = 4  # objects within objects, as in a key-value cache


@dataclass(frozen=True)
class Checked:
    comparisons: dict[str, Comparison]
    caveat: str | None
    """Why the check was weaker than the promise, if it was."""


class Workload:
    """Use it as a context manager, with gradients off. `run` takes the model itself or anything that stands for it."""

    def __init__(self, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.model = model
        self.call: _Call = (tuple(args), dict(kwargs))
        owners = [getattr(model, "__self__", model), *tree_leaves(self.call)]
        self._modules = [module for owner in owners if isinstance(owner, Module) for module in owner.modules()]
        self._owned = [
            tensor for module in self._modules for tensor in (*module.parameters(False), *module.buffers(False))
        ]
        if any(torch.nn.parameter.is_lazy(tensor) for tensor in self._owned):
            raise BurnishError("The model has lazy parameters that are not made yet. Call it once, then optimize it.")
        self.device = _device_of([*self._owned, *tree_leaves(self.call)])
        self._is_flat = all(isinstance(item, (torch.Tensor, *_SCALARS)) for item in (*args, *kwargs.values()))
        self._journal, self._attributes, self._random = Journal(), Attributes(self._modules), RandomState(self.device)
        self.is_random = False
        self.state: list[torch.Tensor] = []
        """The tensors that the model reads besides its inputs."""

    def __enter__(self) -> "Workload":
        record = RecordDraws()
        try:
            with intercepted(self._journal, record):
                self.run(self.model)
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
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()

    def reset(self) -> None:
        self._journal.undo()
        self._attributes.undo()
        self._random.undo()
        torch.clear_autocast_cache()  # it would keep casts of weights that were swapped in

    def run(self, model: Model, call: _Call | None = None) -> Any:
        args, kwargs = call or self.call
        if not self._is_flat:
            args, kwargs = tree_map(own_copy, (args, kwargs))
        return model(*args, **kwargs)

    def race(self, models: Mapping[str, Model], seconds: float) -> dict[str, list[float]]:
        calls = {name: partial(self.run, model) for name, model in models.items()}
        return Timer(self.device).race(calls, seconds, reset=self.reset)

    def check(self, models: Mapping[str, Model]) -> Checked:
        """Compare each with float64: as given, on other inputs, and with other weights. Each keeps its first fault."""
        generator = torch.Generator(self.device).manual_seed(0)
        weights = [tensor for tensor in self.state if isinstance(tensor, Parameter) and self._can_vary(tensor)]

        def other_input(leaf: Any) -> Any:
            return varied(leaf, generator) if self._can_vary(leaf) and not isinstance(leaf, Parameter) else leaf

        given = self._trial(models, self.call)
        comparisons = dict(given.comparisons)
        for name, changed in (("other inputs", []), ("other weights", weights)):
            call = self.call if changed else tree_map(other_input, self.call)
            # The model may refuse such values, which says nothing about those who stand for it.
            with suppress(BurnishError), swapped(changed, (perturbed(each, generator) for each in changed)):
                for key, found in self._trial(models, call).comparisons.items():
                    if found.fault and not comparisons[key].fault:
                        comparisons[key] = Comparison(f"with {name}, {found.fault}", found.error, found.eager_error)
        return Checked(comparisons, given.caveat)

    def _can_vary(self, leaf: Any) -> bool:
        is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.device == self.device
        return is_dense and leaf.is_floating_point() and leaf.itemsize > 1

    def _trial(self, models: Mapping[str, Model], call: _Call) -> Checked:
        journal, record = Journal(), RecordDraws()
        watched = [leaf for leaf in (*self.state, *tree_leaves(call)) if isinstance(leaf, torch.Tensor)]

        def observe(model: Model, call: _Call = call, modes: Sequence[Interceptor] = ()) -> list[torch.Tensor]:
            """The outputs, and what the call left in the tensors that it wrote."""
            self.reset()
            try:
                with intercepted(*modes):
                    results = _tensors_in(self.run(model, call))
                now = [leaf for leaf in (*self.state, *tree_leaves(call)) if isinstance(leaf, torch.Tensor)]
                results += [tensor for tensor, original in zip(now, watched, strict=True) if id(original) in written]
                return [result.detach().clone() if written else result for result in results]
            finally:
                journal.undo()

        written: set[int] = set()
        try:
            observe(self.model, modes=[journal])
            written |= {id(tensor) for tensor in watched if journal.was_written(tensor)}
            eager = observe(self.model, modes=[record])
        except Exception as error:
            raise BurnishError(f"The model fails when it is called again: {blame(error)}.") from error

        exact, caveat = None, None
        # Matrices hold most of the bytes, and most ops take them in their own dtype and widen them one at a time.
        for spare_matrices in (True, False):
            wide = [each for each in self.state if not (spare_matrices and each.dim() == 2 and id(each) not in written)]
            try:
                with warnings.catch_warnings(action="ignore"), swapped(wide, (widen(each.data) for each in wide)):
                    wide_call = tree_map(lambda leaf: leaf if isinstance(leaf, Parameter) else _widened(leaf), call)
                    exact, caveat = observe(self.model, wide_call, [Float64(record.draws)]), None
                break
            except Exception as error:
                caveat = f"it does not run in float64 ({summarize(error)})"
        if exact is not None and (
            len(exact) != len(eager) or not compare(eager, eager, exact, strict=False).conclusive
        ):
            caveat = "eager itself is far from float64 on these inputs"

        comparisons = {}
        for name, model in models.items():
            try:
                results = observe(model)
                comparisons[name] = compare(results, eager, None if caveat else exact, strict=False)
            except Exception as error:
                comparisons[name] = Comparison(f"it raised {summarize(error)}")
        self.reset()
        return Checked(comparisons, caveat)


@contextmanager
def intercepted(*modes: Interceptor) -> Iterator[None]:
    """Parts that the model compiles itself run eagerly inside. Dynamo would otherwise give up on them for good."""
    with ExitStack() as stack:
        for mode in modes:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(mode)
        yield


def _widened(leaf: Any) -> Any:
    return widen(leaf) if isinstance(leaf, torch.Tensor) else leaf


def own_copy(leaf: Any) -> Any:
    """A call may change an object that it is given, such as a cache. Tensors are covered by the journal."""
    if isinstance(leaf, (torch.Tensor, *_SCALARS)) or callable(leaf):
        return leaf
    try:
        return copy.deepcopy(leaf)
    except (TypeError, RuntimeError):
        return leaf


def _tensors_in(output: Any, depth: int = 0) -> list[torch.Tensor]:
    tensors = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf if leaf.layout == torch.strided else leaf.to_dense())
        elif isinstance(leaf, bool | int | float | numpy.ndarray):
            tensors.append(torch.tensor(leaf))
        elif hasattr(leaf, "__dict__") and not callable(leaf) and depth < _DEEPEST_OUTPUT:
            tensors += _tensors_in(dict(sorted(vars(leaf).items())), depth + 1)
    return tensors


def _device_of(leaves: Sequence[Any]) -> torch.device:
    devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise BurnishError(f"The model and its inputs are on {names}. Put them on the CPU or on one NVIDIA GPU.")
    return devices.pop() if devices else torch.device("cpu")

"""Whether what stands for a whole model computes it: on the user's call, on other inputs, and with other weights."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter

from burnish.core.errors import BurnishError, blame, summarize
from burnish.core.task import Model
from burnish.core.torch_api import Interceptor, has_fixed_address, multiplies, tree_leaves, tree_map
from burnish.judge.float64 import Float64, RecordDraws, widen
from burnish.judge.gradients import least_sizes
from burnish.judge.inputs import nudged, perturbed, varied
from burnish.judge.memory import free_bytes
from burnish.judge.state import Journal, swapped
from burnish.judge.tolerance import FEW, SAMPLES, Comparison, Known, Nearby, compare
from burnish.judge.workload import Call, Workload, intercepted, tensors_in

_MOST_COPIED_BYTES = 3 << 29  # of weights at a time, so that a large model needs little memory beyond its own
_MOST_WIDE_BYTES = 2 << 30  # of float64 weights, for a model that does not run unless they are all there at once
_TRAINING_COPIES = 4  # of those, for the weights, their gradients and the activations
# Most ops take a weight in its own dtype and widen it for a moment. Convolutions compare dtypes first.
_SPARED_RANKS = ((2, 3), (2,), ())
_MOST_NUDGED_BYTES = 64 << 20  # the smallest weights, those of norms above all, change every rounding after them


@dataclass(frozen=True)
class Checked:
    comparisons: dict[str, Comparison]
    caveat: str | None
    """Why the check was weaker than the promise, if it was."""


def check_models(
    workload: Workload, models: Mapping[str, Model], eager: Model | None = None, frozen: bool = False
) -> Checked:
    """Compare each with float64: as given, on other inputs, and with other weights. Each keeps its first fault.

    `eager` sets the tolerance, if it is not the model itself. `frozen` ones need not follow the weights.
    """
    generator = torch.Generator(workload.device).manual_seed(0)
    vary = partial(varied, generator=generator)
    weights = [each for each in workload.state if isinstance(each, Parameter) and _can_vary(each, workload)]
    weights = [] if frozen else weights
    smallest = next(_groups(sorted(weights, key=torch.numel), _MOST_NUDGED_BYTES), [])
    given = _Trial(workload, workload.call, eager, smallest).check(models)
    comparisons = dict(given.comparisons)
    for changed in [[], *_groups(weights, _MOST_COPIED_BYTES)]:
        name = "other weights" if changed else "other inputs"
        call = workload.call if changed else _other_inputs(workload, workload.call, vary)
        # The model may refuse such values, which says nothing about those who stand for it.
        with suppress(BurnishError), swapped(changed, (perturbed(each, generator) for each in changed)):
            for key, found in _Trial(workload, call, eager, smallest).check(models).comparisons.items():
                if found.fault and not comparisons[key].fault:
                    comparisons[key] = replace(found, fault=f"with {name}, {found.fault}")
    return Checked(comparisons, given.caveat)


def check_as_given(workload: Workload, models: Mapping[str, Model], eager: Model | None = None) -> Checked:
    return _Trial(workload, workload.call, eager).check(models)


class _Trial:
    """One call, with eager's results and float64's. Calls near it have its inputs and the `movable` weights nudged."""

    def __init__(
        self, workload: Workload, call: Call, yardstick: Model | None, movable: Sequence[torch.Tensor] = ()
    ) -> None:
        self._workload, self._call, self._journal = workload, call, Journal()
        self._yardstick, self._movable = yardstick, movable
        self._nearby: dict[bool, list[dict[int, Nearby]]] = {}
        self._watched = self._tensors_of(call)
        self._written: set[int] = set()
        self._gradient_count = len(workload.sources(call)) if workload.train else 0
        self._changed_count = 0
        record, narrowest = RecordDraws(), _Narrowest()
        try:
            self._observe(workload.model, call, self._journal)
            self._written = {id(tensor) for tensor in self._watched if self._journal.was_written(tensor)}
            self._eager = self._observe(workload.model if yardstick is None else yardstick, call, record, narrowest)
        except BurnishError:
            raise
        except Exception as error:
            raise BurnishError(f"The model fails when it is called again: {blame(error)}.") from error
        self._arithmetic = narrowest.dtype
        self._known: Known = {}
        self._exact, self._caveat = self._in_float64(record.draws)
        if self._exact is not None and not self._is_near(self._exact):
            self._exact, self._caveat = None, "eager itself is far from float64 on these inputs"
            self._known.clear()

    def check(self, models: Mapping[str, Model]) -> Checked:
        comparisons, sizes = {}, self._least_sizes()
        nearby = None if self._exact is None else self._errors_nearby
        for name, model in models.items():
            try:
                comparisons[name] = self._compare(self._observe(model, self._call), sizes, nearby)
            except Exception as error:
                comparisons[name] = Comparison(f"it raised {summarize(error)}")
        self._workload.reset()
        return Checked(comparisons, self._caveat)

    def _observe(self, model: Model, call: Call, *modes: Interceptor) -> list[torch.Tensor]:
        """The outputs, what the call left in the tensors that it wrote, and the gradients."""
        self._workload.reset()
        try:
            with intercepted(*modes):
                results = tensors_in(self._workload.run(model, call))
            returned = {id(each) for each in results if has_fixed_address(each)}  # a large cache counts once
            pairs = zip(self._tensors_of(call), self._watched, strict=True)
            changed = [now for now, before in pairs if id(before) in self._written and id(now) not in returned]
            end, self._changed_count = len(results) - self._gradient_count, len(changed)
            results[end:end] = changed
            return [result.detach().clone() if self._written else result.detach() for result in results]
        finally:
            self._journal.undo()

    def _tensors_of(self, call: Call) -> list[torch.Tensor]:
        return [leaf for leaf in (*self._workload.state, *tree_leaves(call)) if isinstance(leaf, torch.Tensor)]

    def _in_float64(self, draws: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor] | None, str | None]:
        """The results, or why there are none."""
        caveat, workload = None, self._workload
        most_bytes, needed = _MOST_WIDE_BYTES, set(self._written)
        if workload.train:  # autograd wants a gradient in its weight's dtype
            most_bytes = max(most_bytes, free_bytes(workload.device) // _TRAINING_COPIES)
            needed |= set(map(id, workload.sources(self._call)))
        choices = ([t for t in workload.state if t.dim() not in spared or id(t) in needed] for spared in _SPARED_RANKS)
        for wide in {len(each): each for each in choices}.values():  # each holds the one before, and none is run twice
            if (caveat or workload.train) and sum(t.numel() for t in wide) * torch.float64.itemsize > most_bytes:
                return None, caveat or "there is too little memory for its weights and gradients in float64"
            try:
                with warnings.catch_warnings(action="ignore"), swapped(wide, (widen(each.data) for each in wide)):
                    return self._observe(workload.model, tree_map(_widened, self._call), Float64(draws)), None
            except Exception as error:
                caveat = f"it does not run in float64 ({summarize(error)})"
        return None, caveat

    def _is_near(self, exact: Sequence[torch.Tensor]) -> bool:
        return len(exact) == len(self._eager) and self._compare(self._eager, self._least_sizes()).conclusive

    def _least_sizes(self) -> list[float]:
        """Outputs have none. Written tensors have one among themselves, and so have gradients."""
        gradients = len(self._eager) - self._gradient_count
        state = gradients - self._changed_count
        sizes = [0.0] * state
        for kind in (slice(state, gradients), slice(gradients, None)):
            sizes += least_sizes(self._eager[kind], self._exact and self._exact[kind])
        return sizes

    def _compare(
        self,
        results: Sequence[torch.Tensor],
        sizes: Sequence[float],
        nearby: Callable[[int], Sequence[Nearby]] | None = None,
    ) -> Comparison:
        return compare(results, self._eager, self._exact, False, self._arithmetic, sizes, self._known, nearby)

    def _errors_nearby(self, index: int) -> list[Nearby]:
        is_gradient = index >= len(self._eager) - self._gradient_count
        if is_gradient not in self._nearby:
            workload = self._workload if is_gradient else self._workload.without_backward()
            self._nearby[is_gradient] = [self._errors_when_nudged(workload, seed) for seed in range(1, SAMPLES)]
        return [errors[index] for errors in self._nearby[is_gradient] if index in errors]

    def _errors_when_nudged(self, workload: Workload, seed: int) -> dict[int, Nearby]:
        """Of each result that has few values. There are none if that call proves nothing."""
        nudge = partial(nudged, generator=torch.Generator(workload.device).manual_seed(seed))
        with suppress(BurnishError, torch.OutOfMemoryError), swapped(self._movable, map(nudge, self._movable)):
            near = _Trial(workload, _other_inputs(workload, self._call, nudge), self._yardstick)
            results = zip(self._eager, near._eager, near._exact or (), strict=False)
            return {
                index: Nearby.of(eager, exact)
                for index, (own, eager, exact) in enumerate(results)
                if own.numel() < FEW and own.shape == eager.shape == exact.shape
            }
        return {}


class _Narrowest(Interceptor):
    """The smallest floating-point type that a product or convolution took."""

    dtype: torch.dtype = torch.float64

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if multiplies(op) and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
            self.dtype = min(self.dtype, args[0].dtype, key=lambda dtype: dtype.itemsize)
        return op(*args, **kwargs)


def _can_vary(leaf: Any, workload: Workload) -> bool:
    is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.device == workload.device
    return is_dense and leaf.is_floating_point() and leaf.itemsize > 1


def _other_inputs(workload: Workload, call: Call, vary: Callable[[torch.Tensor], torch.Tensor]) -> Call:
    def other(leaf: Any) -> Any:
        if isinstance(leaf, Parameter) or not _can_vary(leaf, workload):
            return leaf
        return vary(leaf).requires_grad_(leaf.requires_grad)

    changed: Call = tree_map(other, call)
    return changed


def _groups(weights: Sequence[torch.Tensor], most_bytes: int) -> Iterator[list[torch.Tensor]]:
    """All of them in turn, as many at a time as may be copied."""
    group, size = list[torch.Tensor](), 0
    for weight in weights:
        if group and size + weight.nbytes > most_bytes:
            yield group
            group, size = [], 0
        group.append(weight)
        size += weight.nbytes
    if group:
        yield group


def _widened(leaf: Any) -> Any:
    is_input = isinstance(leaf, torch.Tensor) and not isinstance(leaf, Parameter)
    return widen(leaf).detach().requires_grad_(leaf.requires_grad) if is_input else leaf

"""Before a rejection: would float64 itself answer so, had rounding or a tie gone another way?"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from burnish.core.tensors import is_static
from burnish.core.torch_api import schema_arguments
from burnish.judge.distances import CHUNK_ELEMENTS
from burnish.judge.float64 import Float64
from burnish.judge.memory import raw
from burnish.referee.calling import tensors_in
from burnish.referee.reference import Call, Outputs, Reference
from burnish.referee.survey import is_summing

aten = torch.ops.aten

_RUNS = 12
_PATIENCE_S = 2.0
_REACH = 3
"""An element is excused if it lies within this many times the distance that a nudge moved the exact value."""

_INDEXING = {aten.argmax.default, aten.argmin.default}
_SELECTING = {
    aten.max.dim,
    aten.min.dim,
    aten.topk.default,
    aten.sort.default,
    aten.sort.stable,
    aten.kthvalue.default,
    aten.median.dim,
}
_POOLING = {aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default}


def excuse(
    reference: Reference,
    call: Call,
    answers: tuple[Outputs, Outputs, Outputs],
    nudge_size: float,
    fault: Callable[[], str | None],
) -> bool:
    """Whether `fault` goes away once each excused element of the result has been given eager's value, in place.

    `answers` are the result, eager's and the exact one. Inputs, weights and sums move by `nudge_size` of themselves.
    """
    results, eager, exact = answers
    claimed = [each.clone() for each in results.values() if each.dtype in (torch.int32, torch.int64)]
    coarsest = max((torch.finfo(each.dtype).eps for each in _floats(call.inputs)), default=nudge_size)
    start, previous, seeds = time.monotonic(), fault(), itertools.count()
    for run in range(_RUNS):
        mode = _OtherChoices(reference.draws, run, max(coarsest, 8 * nudge_size), nudge_size, claimed)
        try:
            moved = reference.exact(call, mode, partial(_nudge, size=nudge_size, seeds=seeds))
        except Exception:
            return False
        for name, result in results.items():
            if name in moved and result.shape == moved[name].shape == exact[name].shape:
                _excuse_elements(result, eager[name], exact[name], moved[name])
        del moved
        if (remaining := fault()) is None:
            return True
        if remaining == previous and time.monotonic() - start > _PATIENCE_S:
            break
        previous = remaining
    return False


def _floats(inputs: Sequence[Any]) -> Iterator[torch.Tensor]:
    return (each for each in tensors_in(inputs) if each.is_floating_point())


def _nudge(tensor: torch.Tensor, size: float, seeds: Iterator[int]) -> None:
    generator = torch.Generator(tensor.device).manual_seed(next(seeds))
    for chunk in raw(tensor).view(tensor.dtype).split(CHUNK_ELEMENTS):
        chunk.mul_(torch.empty_like(chunk).random_(0, 2, generator=generator).mul_(2 * size).add_(1 - size))


def _excuse_elements(result: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor, moved: torch.Tensor) -> None:
    chunks = (each.reshape(-1).split(CHUNK_ELEMENTS) for each in (result, eager, exact, moved))
    for got, near, true, other in zip(*chunks, strict=True):
        if got.is_floating_point() or got.is_complex():
            true, other, wide = (
                each.to(torch.complex128 if got.is_complex() else torch.float64) for each in (true, other, got)
            )
            excused = (wide - true).abs() <= _REACH * (other - true).abs().nan_to_num(posinf=0)
        else:
            excused = got == other
        got.copy_(torch.where(excused, near, got))


class _OtherChoices(Float64):
    """Rounds each op's result another way.

    Where an op picks among values that tie, or nearly, it picks others: the last, the first, then at random.
    If the candidate returned the op's indices and they pick such values, it picks those.
    """

    def __init__(
        self, draws: Iterable[torch.Tensor], run: int, closeness: float, nudge_size: float, claimed: list[torch.Tensor]
    ) -> None:
        super().__init__(draws)
        self._run, self._closeness, self._claimed = run, closeness, claimed
        self._nudge_size, self._seeds = nudge_size, itertools.count(run << 20)

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op not in _INDEXING | _SELECTING | _POOLING or not args[0].dim() or not args[0].numel():
            return self._inexactly(op, args, kwargs)
        source = args[0].double()
        schema = schema_arguments(op)
        given = {each.name: each.default_value for each in schema}
        given |= dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        dim = given.get("dim")
        slack = source.abs().nan_to_num(posinf=0) * self._closeness + 1e-30 if args[0].is_floating_point() else 0.25
        found = op(source + slack * self._preference(source, dim), *args[1:], **kwargs)
        indices = found if op in _INDEXING else found[1]
        if op in _POOLING:
            planes = source.dim() - (2 if op is aten.max_pool2d_with_indices.default else 3)
            source, dim, picks = source.flatten(planes), -1, indices.flatten(planes)
        else:
            source, dim = (source.flatten(), 0) if dim is None else (source, dim)
            picks = indices.reshape([-1 if axis == dim % source.dim() else n for axis, n in enumerate(source.shape)])
        for claim in () if op in _POOLING else self._claimed:  # a pool's index must also lie in its window
            if claim.numel() == picks.numel() and claim.device == picks.device:
                picks = self._follow(claim.reshape(picks.shape).long(), picks, source, dim)
        values = source.gather(dim, picks).reshape(indices.shape)
        values = values if args[0].is_floating_point() else values.to(args[0].dtype)
        return picks.reshape(indices.shape) if op in _INDEXING else (values, picks.reshape(indices.shape))

    def _inexactly(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A norm hides its sums, and may subtract all but their error. So its operand moves in their place."""
        if any(each.alias_info for each in schema_arguments(op)) or "_unsafe_view" in str(op):
            return super().intercept(op, args, kwargs)
        if "_norm" in str(op) and is_static(args[0]):
            args = (self._moved(args[0].clone(), self._nudge_size), *args[1:])
        size = self._nudge_size if is_summing(op) else min(self._nudge_size, torch.finfo(torch.float32).eps)
        return self._moved(super().intercept(op, args, kwargs), size)

    def _moved(self, tensor: Any, size: float) -> Any:
        """In place. Values that float32 holds exactly, such as positions, stay."""
        if is_static(tensor) and tensor.dtype is torch.float64:
            generator = torch.Generator(tensor.device).manual_seed(next(self._seeds))
            for chunk in raw(tensor).view(tensor.dtype).split(CHUNK_ELEMENTS):
                steps = torch.empty_like(chunk).random_(0, 2, generator=generator).mul_(2).sub_(1)
                chunk.mul_(steps.mul_(chunk != chunk.float()).mul_(size).add_(1))
        return tensor

    def _preference(self, source: torch.Tensor, dim: int | None) -> torch.Tensor:
        """From -1 to 1 for each element."""
        if self._run >= 2:
            generator = torch.Generator(source.device).manual_seed(self._run)
            return torch.empty_like(source).uniform_(-1, 1, generator=generator)
        shape = (
            source.shape
            if dim is None
            else [n if axis == dim % source.dim() else 1 for axis, n in enumerate(source.shape)]
        )
        ramp = torch.linspace(-1, 1, torch.Size(shape).numel(), dtype=source.dtype, device=source.device)
        return ramp.view(shape) * (1 - 2 * self._run)

    def _follow(self, claim: torch.Tensor, picks: torch.Tensor, source: torch.Tensor, dim: int) -> torch.Tensor:
        inside = claim.clamp(0, source.shape[dim] - 1)
        ours, theirs = source.gather(dim, picks), source.gather(dim, inside)
        is_tied = (ours == theirs) | ((ours - theirs).abs() <= 2 * self._closeness * theirs.abs() + 1e-30)
        is_valid = (is_tied & (inside == claim)).all(dim, keepdim=True)
        is_valid &= (claim.sort(dim).values.diff(dim=dim) != 0).all(dim, keepdim=True)
        return torch.where(is_valid, claim, picks)

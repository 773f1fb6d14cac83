"""The backward pass that a check or a timing gives a model."""

import math
from collections.abc import Sequence

import torch

from burnish.core.errors import BurnishError
from burnish.judge.tolerance import rms, trust_limit


def cotangent(end: torch.Tensor, salt: int) -> torch.Tensor:
    """A gradient for `end`. It is made by a hash, of values that every float type holds, so all runs get the same."""
    index = torch.arange(end.numel(), device=end.device).add_(salt)
    hashed = index.mul_(2654435761).bitwise_xor_(index >> 15).mul_(2246822519).bitwise_right_shift_(17)
    return hashed.remainder_(127).sub_(63).to(end.dtype).div_(64).view(end.shape)


class Backward:
    """Differentiates a model's losses, which are its scalar outputs, or else all outputs. No `.grad` is written."""

    def __init__(self) -> None:
        self._cotangents: dict[tuple[object, ...], torch.Tensor] = {}
        self._unsettled: torch.device | None = None

    def __call__(self, outputs: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        ends = [each for each in outputs if each.requires_grad]
        if not ends or not sources:
            raise BurnishError("No output of the model needs a gradient, so there is no backward. Leave `train` out.")
        ends = [each for each in ends if each.dim() == 0] or ends
        given = [self._for(index, end) for index, end in enumerate(ends)]
        found = torch.autograd.grad(ends, sources, given, materialize_grads=True)
        self._unsettled = next((each.device for each in found if each.is_cuda), None)
        return [each if each.layout == torch.strided else each.to_dense() for each in found]

    def settle(self) -> None:
        """Wait until autograd has let go of the last gradients, whose memory a CUDA graph needs for its next replay.

        Its thread for a GPU wakes the caller before it drops them. It works in turn, so an empty backward ends later.
        """
        device, self._unsettled = self._unsettled, None
        if device is not None:
            with torch.enable_grad():
                nothing = torch.empty(0, device=device, requires_grad=True)
                torch.autograd.grad(nothing.view(0), nothing, nothing.detach())

    def _for(self, index: int, end: torch.Tensor) -> torch.Tensor:
        key = (index, end.shape, end.dtype)
        if key not in self._cotangents:
            self._cotangents[key] = cotangent(end, index) if end.dim() else torch.ones_like(end)
        return self._cotangents[key]


def least_sizes(eager: Sequence[torch.Tensor], exact: Sequence[torch.Tensor] | None) -> list[float]:
    """For each gradient, or each tensor that a call writes, the size that its errors are relative to if it is smaller.

    Some are zero but for rounding: the gradient of a bias before a norm, or the running mean of what was normalized
    already. They are held to the size of the largest. Without a float64 run they are known by being far below it.
    """
    sizes = [rms(each) if each.is_floating_point() else math.nan for each in exact or eager]
    largest = max(filter(math.isfinite, sizes), default=0.0)
    if exact is None:
        are_noise = [size < 1e-2 * trust_limit(each.dtype) * largest for size, each in zip(sizes, eager, strict=True)]
    else:
        measured = zip(eager, exact, sizes, strict=True)
        are_noise = [math.isfinite(size) and rms(near - true) > size for near, true, size in measured]
    return [largest * is_noise for is_noise in are_noise]

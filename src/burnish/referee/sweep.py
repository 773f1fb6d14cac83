"""Where else a candidate is valid: other sizes, strides and alignments. It does not change the verdict."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from burnish.core.task import MissingToolError
from burnish.core.tensors import TensorSpec
from burnish.referee.calling import replacing, tensors_in
from burnish.referee.examiner import Examiner
from burnish.referee.judgement import RejectionError
from burnish.referee.parties import Parties
from burnish.referee.trials import Trial

Change = Callable[[torch.Tensor], torch.Tensor]

VALID = "valid"
_MOST_SIZES = 4


def sweep(parties: Parties, examiner: Examiner) -> dict[str, str]:
    """By variation, `valid` or what went wrong. Those that the reference refuses are left out."""
    results = {}
    for name, change in _changes(parties.draws.specs, may_grow=not parties.is_large):
        inputs = parties.draws.make(Trial(""))
        changed = [change(tensor) for tensor in tensors_in(inputs)]
        if list(map(TensorSpec.of, changed)) == parties.draws.specs:
            continue
        inputs = replacing(inputs, dict(enumerate(changed)))
        try:
            parties.revive_candidate()
            if examiner.attempt(Trial(name, is_fresh=True), inputs):
                results[name] = VALID
        except (RejectionError, MissingToolError) as error:
            results[name] = str(error)
    parties.revive_candidate()
    return results


def _changes(specs: list[TensorSpec], may_grow: bool) -> Iterator[tuple[str, Change]]:
    sizes = sorted({size for spec in specs for size in spec.shape if size > 1}, reverse=True)[:_MOST_SIZES]
    for size in sizes:
        for other in sorted({1, size // 2, size - 1, size + 1, *[2 * size + 3] * may_grow}):
            yield f"size {size} -> {other}", partial(_resized, size=size, other=other)
    yield "transposed strides", lambda tensor: tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor
    yield "padded rows", _padded
    yield "off alignment by one element", lambda tensor: replace(TensorSpec.of(tensor), misalignment=1).holding(tensor)


def _resized(tensor: torch.Tensor, size: int, other: int) -> torch.Tensor:
    """Axes of equal size change together, since they usually must."""
    for axis in (axis for axis, length in enumerate(tensor.shape) if length == size):
        tensor = tensor.index_select(axis, torch.arange(other, device=tensor.device) % size)
    return tensor


def _padded(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() < 2:
        return tensor
    return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 16)[..., :-16].copy_(tensor)

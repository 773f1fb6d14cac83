"""The declaration of `first_occurrences`, and the functions that users call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from burnish.core.dynamo_api import never_compiled
from burnish.core.errors import BurnishError
from burnish.core.tensors import dtype_name
from burnish.ops.declaration import Case, Op, Peer, Sampler, memory_bound
from burnish.ops.dispatch import AUTO, first_willing, select
from burnish.ops.hashing import reference
from burnish.ops.hashing.partitions import PARTITIONS
from burnish.ops.hashing.probing import PROBING, Slots
from burnish.ops.registration import register

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def first_occurrences(keys: Tensor) -> Tensor:
    """For each of the integer `keys` [count], or each row of [count, width], the index of the first that equals it.

    The result is int64 [count]. Unlike `unique`, this never waits for the GPU.

    >>> burnish.ops.first_occurrences(torch.tensor([7, -1, 7, 3, -1]))
    tensor([0, 1, 0, 3, 1])
    """
    return _OP(keys)[0]


@never_compiled
def unique(keys: Tensor, *, return_inverse: bool = False, return_counts: bool = False) -> Tensor | tuple[Tensor, ...]:
    """`torch.unique(keys, dim=0)` for integers [count] or [count, width], but in the order of first occurrence.

    >>> burnish.ops.unique(torch.tensor([7, -1, 7, 3, -1]), return_inverse=True, return_counts=True)
    (tensor([ 7, -1,  3]), tensor([0, 1, 0, 2, 1]), tensor([2, 2, 1]))
    """
    try:
        _check(keys)
    except BurnishError as error:
        raise BurnishError(f"unique: {error}") from None
    if takes_kernels(keys):
        with torch.cuda.device(keys.device if keys.is_cuda else -1):
            design = Slots.scratch(keys) if PARTITIONS.declines(keys) else PARTITIONS
            found, inverse = design.distinct(keys.contiguous(), return_inverse or return_counts)
    else:
        found, inverse = reference.distinct(keys)
    if inverse is None or not (return_inverse or return_counts):
        return found
    return found, *[inverse] * return_inverse, *([inverse.bincount()] if return_counts else [])


def takes_kernels(keys: Tensor) -> bool:
    """Where a GPU does not, this warns once."""
    return select(_OP.op, AUTO, [keys], warn=True) is not None


def require_integers(dtype: torch.dtype) -> None:
    if dtype not in _INTEGERS:
        taken = ", ".join(map(dtype_name, _INTEGERS))
        raise BurnishError(
            f"keys are {dtype_name(dtype)}, and must be one of {taken}. To compare bits, `view` them so."
        )


def _check(keys: Tensor) -> None:
    require_integers(keys.dtype)
    if keys.dim() not in (1, 2) or 0 in keys.shape[1:]:
        raise BurnishError(f"keys has shape {list(keys.shape)}, and must have [count] or [count, width of 1 or more].")


def _drawn(values: int, *shape: int, dtype: torch.dtype = torch.int64) -> Callable[[Sampler], dict[str, Any]]:
    """An odd factor spreads the values over the dtype's range."""
    return lambda sample: {"keys": sample.integers(0, values, *shape, dtype=dtype) * (torch.iinfo(dtype).max // 7 | 1)}


def _by_unique(keys: Tensor) -> Tensor:
    found, inverse = keys.unique(return_inverse=True, dim=0 if keys.dim() == 2 else None)
    places = torch.arange(len(keys), device=keys.device)
    return places.new_empty(len(found)).scatter_reduce_(0, inverse, places, "amin", include_self=False)[inverse]


_KERNELS = [PARTITIONS.kernel, PROBING]
_OP = register(
    Op(
        reference.first_occurrences,
        check=_check,
        outputs=lambda keys: [keys.new_empty(keys.shape[0], dtype=torch.int64)],
        kernels=_KERNELS,
        choose=first_willing(_KERNELS),
        cases={
            "repeats": Case(_drawn(200, 600)),
            "strided_rows": Case(lambda sample: {"keys": sample.integers(-2, 3, 3, 300).mT}),
            "one_key": Case(_drawn(1, 1)),
            "no_keys": Case(_drawn(1, 0, 2)),
            "voxels": Case(_drawn(128, 1 << 22, 3, dtype=torch.int32), "model", batched=("keys",)),
            "identifiers": Case(_drawn(1 << 20, 1 << 24), "model"),
            "all_distinct": Case(_drawn(1 << 62, 1 << 24), "model"),
            "few_values": Case(_drawn(16, 1 << 24), "model"),
            "too_many": Case(_drawn(2, 10**9 + 1), "beyond"),
        },
        cost=memory_bound,
        peers=[Peer("torch", lambda: _by_unique, "unique and scatter")],
        dtypes=[],
        differentiable_outputs=0,
        limits="10^9 keys",
        cards=["H100", "H200"],
    )
)

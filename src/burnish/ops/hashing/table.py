"""A table that lasts from call to call."""

import torch
from torch import Tensor

from burnish.core.dynamo_api import never_compiled
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dtype
from burnish.ops.hashing import op, reference
from burnish.ops.hashing.probing import MOST_KEYS, Slots


class HashTable:
    """Numbers up to `capacity` integer keys from 0, in the order of first occurrence. With a `width`, a key is a row.

    A key's number never changes, so keep its values in that row of your own tensors.

    >>> table = burnish.ops.HashTable(100, device="cpu")
    >>> table.insert(torch.tensor([70, -5, 70])), table.insert(torch.tensor([9, -5]))
    (tensor([0, 1, 0]), tensor([2, 1]))
    >>> table.find(torch.tensor([9, 8])), table.keys
    (tensor([ 2, -1]), tensor([70, -5,  9]))
    """

    def __init__(
        self,
        capacity: int,
        width: int | None = None,
        *,
        dtype: torch.dtype = torch.int64,
        device: torch.device | str = "cuda",
    ) -> None:
        op.require_integers(dtype)
        if not 1 <= capacity <= MOST_KEYS:
            raise BurnishError(f"capacity is {capacity}, and must be from 1 to {MOST_KEYS}.")
        if width is not None and width < 1:
            raise BurnishError(f"width is {width}, and must be at least 1, or None for keys that are single numbers.")
        self._stored = torch.zeros((capacity, width) if width else (capacity,), dtype=dtype, device=device)
        self._slots = Slots(capacity, self._stored.device) if op.takes_kernels(self._stored) else None
        self._size = 0

    def __len__(self) -> int:
        return self._size

    @property
    def capacity(self) -> int:
        return len(self._stored)

    @property
    def keys(self) -> Tensor:
        """By number. This is the table's own memory, so do not write to it."""
        return self._stored[: self._size]

    @never_compiled
    def insert(self, keys: Tensor) -> Tensor:
        """The int64 numbers [...] of keys [...] or [..., width]. If the new ones do not all fit, none is added."""
        flat, shape = self._flattened(keys)
        if not len(flat):
            return flat.new_empty(shape, dtype=torch.int64)
        inserted = self._slots.insert(self._stored, self._size, flat) if self._slots else self._insert_by_sorting(flat)
        if inserted is None:
            raise BurnishError(
                f"The hash table is full: it holds {self._size} keys of {self.capacity}, and more than "
                f"{self.capacity - self._size} of these are new. None was added. Insert its `keys` into a larger one."
            )
        numbers, self._size = inserted
        return numbers.view(shape)

    @never_compiled
    def find(self, keys: Tensor) -> Tensor:
        """The same, with -1 for a key that is absent. It never waits for the GPU."""
        flat, shape = self._flattened(keys)
        if not len(flat):
            return flat.new_empty(shape, dtype=torch.int64)
        return (self._slots.find(self._stored, flat) if self._slots else reference.find(self.keys, flat)).view(shape)

    def _insert_by_sorting(self, keys: Tensor) -> tuple[Tensor, int] | None:
        every, numbers = reference.distinct(torch.cat([self.keys, keys]))
        if len(every) > self.capacity:
            return None
        self._stored[: len(every)] = every
        return numbers[self._size :], len(every)

    def _flattened(self, keys: Tensor) -> tuple[Tensor, torch.Size]:
        require_dtype([self._stored.dtype], keys=keys)
        if keys.device != self._stored.device:
            raise BurnishError(f"keys is on {keys.device} and the table on {self._stored.device}.")
        row = self._stored.shape[1:]
        if row and keys.shape[-1:] != row:
            raise BurnishError(f"keys has shape {list(keys.shape)}, and must have [..., {row[0]}].")
        return keys.reshape(-1, *row).contiguous(), keys.shape[:-1] if row else keys.shape

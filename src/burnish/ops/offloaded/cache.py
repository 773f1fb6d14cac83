"""The cache: which pages a step attends to, and where they lie."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.core.dynamo_api import never_compiled
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.attention.declaring import require_heads
from burnish.ops.offloaded.transfer import copy_rows
from burnish.ops.sparse_attention.op import sparse_attention

_FORCED = 3  # pages: the first, the current one and the one before


class OffloadedCache:
    """One layer's keys and values in host memory, with the `resident` pages of each head that matter on the card.

    A step attends to the resident pages alone, so it is lossy once a sequence has more. Those are the first page and
    the last two, the `fetches` whose mean keys score highest with the query, and the best of those already there. So
    a step moves at most `fetches` pages for each sequence and head to the card.

    >>> cache = burnish.ops.OffloadedCache(2, 1000, 2, 32, page_size=16, resident=8, fetches=2, device="cpu")
    >>> cache.load(0, *torch.randn(2, 900, 2, 32, dtype=torch.bfloat16))
    >>> q, k, v = torch.randn(3, 2, 1, 2, 32, dtype=torch.bfloat16)
    >>> cache.step(q, k, v).shape, cache.lengths.tolist()
    (torch.Size([2, 1, 2, 32]), [901, 1])
    """

    lengths: Tensor
    """[batch]"""
    pages: Tensor
    """[batch, kv_heads, resident]: the page in each slot. Those past a sequence's end are empty."""

    def __init__(
        self,
        batch: int,
        max_length: int,
        kv_heads: int,
        dim: int,
        *,
        page_size: int = 64,
        resident: int = 64,
        fetches: int = 8,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cuda",
    ) -> None:
        sizes = {"batch": batch, "max_length": max_length, "kv_heads": kv_heads, "dim": dim, "page_size": page_size}
        for name, size in sizes.items():
            if size < 1:
                raise BurnishError(f"{name} is {size}, and must be at least 1.")
        if not 0 <= fetches <= resident - _FORCED:
            raise BurnishError(f"fetches is {fetches}, and must be from 0 to {_FORCED} less than resident, {resident}.")
        count = cdiv(max_length, page_size)
        self._max_length, self._fetches = max_length, min(fetches, count)
        self._slots = torch.zeros(
            (batch, kv_heads, min(resident, count), page_size, 2, dim), dtype=dtype, device=device
        )
        require_floats(dtype=self._slots)
        shape = batch, kv_heads, count, page_size, 2, dim
        self._host = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._slots.is_cuda)
        # PyTorch does not see kernels use pinned memory. After this copy it waits for the stream before reusing it.
        self._slots.view(-1)[:1].copy_(self._host.view(-1)[:1], non_blocking=True)
        self._key_sums = self._slots.new_zeros((batch, kv_heads, count, dim), dtype=torch.float32)
        self._heads = torch.arange(batch * kv_heads, device=device).view(batch, kv_heads, 1)
        self._numbers = torch.arange(count, device=device)
        self._known_lengths = [0] * batch  # a replayed CUDA graph does not advance these
        self.lengths = self._numbers.new_zeros(batch)
        self.pages = self._numbers[:resident].repeat(batch, kv_heads, 1)

    @torch.no_grad()
    def load(self, sequence: int, k: Tensor, v: Tensor) -> None:
        """Starts one sequence afresh, from its prompt's keys and values [tokens, kv_heads, dim] on the card."""
        batch, heads, resident, size, _, dim = self._slots.shape
        require_dimensions("[tokens, kv_heads, dim]", k=k)
        self._require("[tokens, kv_heads, dim]", [len(k), heads, dim], k=k, v=v)
        if not 0 <= sequence < batch:
            raise BurnishError(f"There is no sequence {sequence} in a batch of {batch}.")
        if len(k) > self._max_length:
            raise BurnishError(f"The prompt has {len(k)} tokens, and max_length is {self._max_length}.")
        count = cdiv(len(k), size)
        paged = F.pad(torch.stack([k, v], 2).transpose(0, 1), (0, 0, 0, 0, 0, count * size - len(k)))
        paged = paged.contiguous().view(heads, count, size, 2, dim)
        self._key_sums[sequence] = 0
        self._key_sums[sequence, :, :count] = paged[..., 0, :].sum(2, dtype=torch.float32)
        pages = self._numbers[:resident] + max(0, count - resident) * (self._numbers[:resident] > 0)
        self.pages[sequence], self._slots[sequence, :, : min(count, resident)] = pages, paged[:, pages[:count]]
        self.lengths[sequence] = self._known_lengths[sequence] = len(k)
        if count:
            targets = self._heads[sequence] * len(self._numbers) + self._numbers[:count]
            sources = torch.arange(heads * count, device=k.device)
            copy_rows(paged.flatten(2).flatten(0, 1), self._host.flatten(3).flatten(0, 2), sources, targets)

    @never_compiled
    @torch.no_grad()
    def step(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None) -> Tensor:
        """Appends k and v [batch, 1, kv_heads, dim], and gives the attention of q [batch, 1, heads, dim].

        It can be captured in a CUDA graph. A replay cannot raise, so past `max_length` it gives NaN.
        """
        batch, heads, _, size, _, dim = self._slots.shape
        self._require("[batch, 1, kv_heads, dim]", [batch, 1, heads, dim], k=k, v=v)
        require_heads(q, k, scale)
        self._require("[batch, 1, heads, dim]", [batch, 1, q.shape[2], dim], q=q)
        if max(self._known_lengths) >= self._max_length:
            raise BurnishError(f"A sequence has reached max_length, {self._max_length}. Load another in its place.")
        self._known_lengths = [each + 1 for each in self._known_lengths]

        fits = (self.lengths < self._max_length)[:, None, None]
        position = self.lengths.clamp(max=self._max_length - 1)[:, None, None]
        current, within = position // size, position % size
        self._key_sums.scatter_add_(2, current[..., None].expand(batch, heads, 1, dim), k.transpose(1, 2).float())
        order = self._admit(self._choose(q, current), current)

        token, places = torch.stack([k, v], 3).contiguous().view(-1, 2 * dim), self.pages.shape[2]
        slot = (self.pages == current).int().argmax(2, keepdim=True)
        for store, page in (
            (self._host, self._heads * len(self._numbers) + current),
            (self._slots, self._heads * places + slot),
        ):
            copy_rows(token, store.view(-1, 2 * dim), self._heads, torch.where(fits, page * size + within, -1))
        self.lengths += 1

        offsets = torch.arange(size, device=q.device)
        is_written = self.pages.gather(2, order)[..., None] * size + offsets <= position[..., None]
        indices = torch.where(is_written, order[..., None] * size + offsets, -1).flatten(2)[:, None].int()
        keys, values = self._slots.flatten(2, 3).transpose(1, 2).unbind(3)
        out, _ = sparse_attention(q, keys, values, indices, scale=scale, return_lse=True)
        return torch.where(fits[..., None], out, math.nan)

    def _choose(self, q: Tensor, current: Tensor) -> Tensor:
        """[batch, kv_heads, resident]: the pages for this step, in ascending order."""
        with torch.autocast(q.device.type, enabled=False):
            scores = (q[:, 0].unflatten(1, (self.pages.shape[1], -1)).float() @ self._key_sums.mT).amax(2)
        lowest, highest = torch.finfo(scores.dtype).min, torch.finfo(scores.dtype).max
        scores = scores.nan_to_num(0.0, highest, lowest / 2).masked_fill(self._numbers > current, lowest)
        is_forced = (self._numbers == 0) | ((self._numbers >= current - 1) & (self._numbers <= current))
        best = scores.masked_fill(is_forced, lowest).topk(self._fetches, sorted=False).indices
        is_held = torch.zeros_like(scores, dtype=torch.bool).scatter_(2, self.pages, True)
        is_needed = torch.zeros_like(is_held).scatter_(2, best, True) & (self._numbers < current) | is_forced
        priority = scores.masked_fill(~is_held, -math.inf).masked_fill(is_needed, math.inf)
        wanted: Tensor = priority.topk(self.pages.shape[2], sorted=False).indices
        return wanted.sort().values

    def _admit(self, wanted: Tensor, current: Tensor) -> Tensor:
        """Puts the wanted pages that are missing in the slots of those not wanted. Gives the slot of each."""
        matches = wanted[..., None] == self.pages[..., None, :]
        is_there, is_kept = matches.any(3), matches.any(2)
        free_first = is_kept.int().argsort(dim=2, stable=True)
        turn = ((~is_there).cumsum(2) - 1).clamp(min=0)
        slots = torch.where(is_there, matches.int().argmax(3), free_first.gather(2, turn))
        self.pages.scatter_(2, slots, wanted)
        # The current page is missing only at its first token, when it holds nothing yet.
        sources = torch.where(is_there | (wanted >= current), -1, self._heads * len(self._numbers) + wanted)
        host, card = (each.flatten(3).flatten(0, 2) for each in (self._host, self._slots))
        copy_rows(host, card, sources, self._heads * slots.shape[2] + slots)
        return slots

    def _require(self, meaning: str, shape: list[int], **tensors: Tensor) -> None:
        require_shape(meaning, shape, **tensors)
        require_dtype([self._slots.dtype], **tensors)
        for name, each in tensors.items():
            if each.device != self._slots.device:
                raise BurnishError(f"{name} is on {each.device} and the cache on {self._slots.device}.")

"""Experts in four bits, of which the most used are promoted to full precision within a budget of memory.

The kernels find an expert through the table `places`, which changes only on the stream that runs them. A slot of the
pool is reused in three steps: its expert leaves the table; a copy starts behind everything queued so far, and so behind
the slot's last reader; and the new expert enters the table once the host has seen that copy end.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from burnish.codegen.sizes import cdiv
from burnish.core.cuda_graphs import is_recording
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions
from burnish.ops.fused_experts.op import check_activation, check_weights
from burnish.ops.fused_experts.routing import MOST_EXPERTS, Ids, add_uses
from burnish.ops.mixed_experts.op import mixed_experts
from burnish.ops.mixed_experts.reference import GROUP, quantize_experts

_GRAIN_BYTES = 512  # to which PyTorch rounds each allocation on a GPU
_KEYS = "gate_up_proj", "down_proj"  # transformers' names for w1 and w2

_copy_stream = functools.cache(torch.cuda.Stream)


class Transfer:
    """Copies between the host and a device. They follow the work queued so far, and run beside what comes later."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> None:
        """Each pair is a target and its source."""
        stream = _copy_stream(device) if device.type == "cuda" else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=stream is not None)
                if stream is not None:  # so that its memory outlives the copy, even if the layer does not
                    (target if target.is_cuda else source).record_stream(stream)
        self._end = None if stream is None else stream.record_event()

    def has_ended(self, wait: bool) -> bool:
        if wait and self._end is not None:
            self._end.synchronize()
        return self._end is None or bool(self._end.query())


class MixedExperts(nn.Module):
    """The experts of one layer, for inference. It is called as transformers' experts are.

    w1, w2: as for `fused_experts`, on any device. A copy stays in host memory
    budget_bytes: for all that the layer keeps on `device`. What four bits leave of it becomes the pool
    interval: the calls between two rebalancings, or None to leave them to `rebalance`
    decay: the share of an expert's heat that outlasts a rebalancing. Each use adds 1
    margin: an expert replaces one in the pool if it is hotter by more than this share
    """

    w1_codes: Tensor
    w1_scales: Tensor
    w2_codes: Tensor
    w2_scales: Tensor
    w1_pool: Tensor
    w2_pool: Tensor
    places: Tensor
    uses: Tensor

    def __init__(
        self, w1: Tensor, w2: Tensor, budget_bytes: int, *, activation: str = "silu",
        device: torch.device | str | None = None, interval: int | None = 64, decay: float = 0.8, margin: float = 0.25,
    ) -> None:  # fmt: skip
        super().__init__()
        require_dimensions("[experts, 2 * intermediate, hidden]", w1=w1)
        check_weights(w1, w2, w1.shape[2], w1.dtype)
        check_activation(activation)
        experts, hidden, inner = w2.shape
        if hidden % GROUP or inner % GROUP:
            raise BurnishError(f"The hidden size {hidden} and intermediate size {inner} must be multiples of {GROUP}.")
        if not (0 <= decay <= 1 and margin >= 0 and (interval is None or interval > 0)):
            raise BurnishError(
                f"Give 0 <= decay <= 1, margin >= 0 and interval > 0, not {decay}, {margin}, {interval}."
            )
        sizes = [_nbytes(_layout(w1, w2, pooled).values()) for pooled in range(experts + 1)]
        if not sizes[0] <= budget_bytes:
            raise BurnishError(f"The budget is {budget_bytes} bytes, and the experts take {sizes[0]} in four bits.")
        pooled = sum(size <= budget_bytes for size in sizes) - 1
        for name, (shape, dtype) in _layout(w1, w2, pooled).items():
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=device or w1.device), persistent=False)
        self.activation, self.interval, self.decay, self.margin = activation, interval, decay, margin
        self._holders = list(range(pooled))  # each slot's expert, whether it has arrived or not
        self._heat, self._counted, self._calls = [0.0] * experts, [0] * experts, 0
        self._counts = torch.zeros_like(self.uses, device="cpu")
        self._reading: Transfer | None = None
        self._arriving: deque[tuple[Transfer, int]] = deque()
        self._load(w1, w2)

    @property
    def nbytes(self) -> int:
        """On the device. It never changes."""
        return _nbytes((each.shape, each.dtype) for each in self.buffers())

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        pool: Any = {"places": self.places, "w1_pool": self.w1_pool, "w2_pool": self.w2_pool} if self._holders else {}
        out = mixed_experts(
            hidden_states.to(self.w1_scales.dtype), (self.w1_codes, self.w1_scales), (self.w2_codes, self.w2_scales),
            top_k_weights, top_k_index, activation=self.activation, **pool,
        )  # fmt: skip
        self._count(top_k_index)
        if not (torch.compiler.is_compiling() or is_recording(out.device)):
            self._calls += 1
            if self.interval and self._calls % self.interval == 0:
                self.rebalance()
            else:
                self._advance(wait=False)
        return out.to(hidden_states.dtype)

    def rebalance(self, wait: bool = False) -> None:
        """Moves the pool towards the hottest experts. Call it on the stream that runs the layer.

        Without `wait` it never blocks: it does what the copies under way allow, and later calls do the rest.
        """
        self._advance(wait)
        if self._holders and self._reading is None and not self._arriving:
            self._pin()
            with torch.inference_mode():
                self._reading = Transfer([(self._counts, self.uses)], self.uses.device)
            self._advance(wait)

    def extra_repr(self) -> str:
        return f"experts={len(self.places)}, pooled={len(self._holders)}, nbytes={self.nbytes}"

    def _count(self, ids: Tensor) -> None:
        experts = len(self.uses)
        if ids.is_cuda and ids.numel() and experts <= MOST_EXPERTS and not torch.compiler.is_compiling():
            with torch.cuda.device(ids.device):
                add_uses(Ids.of(ids, experts), self.uses)
        else:
            self.uses += (ids.reshape(-1, 1) == torch.arange(experts, device=ids.device)).sum(0)

    def _advance(self, wait: bool) -> None:
        if self._reading is not None and self._reading.has_ended(wait):
            self._reading = None
            self._promote()
        while self._arriving and self._arriving[0][0].has_ended(wait):
            _, slot = self._arriving.popleft()
            self._enter(self._holders[slot], slot)

    def _promote(self) -> None:
        """Sets the hottest experts outside the pool against the coldest in it."""
        if (counts := self._counts.tolist()) == self._counted:
            return
        history = zip(self._heat, counts, self._counted, strict=True)
        heat = [self.decay * old + now - before for old, now, before in history]
        self._heat, self._counted = heat, counts
        outside = sorted(set(range(len(heat))) - set(self._holders), key=lambda expert: -heat[expert])
        slots = sorted(range(len(self._holders)), key=lambda slot: heat[self._holders[slot]])
        for expert, slot in zip(outside, slots, strict=False):
            if heat[expert] > (1 + self.margin) * heat[self._holders[slot]]:
                self._enter(self._holders[slot], -1)
                self._fetch(expert, slot)

    @torch.inference_mode()
    def _enter(self, expert: int, place: int) -> None:
        self.places[expert].fill_(place)  # a launch, where an assignment might be a copy that the host waits for

    @torch.inference_mode()
    def _fetch(self, expert: int, slot: int) -> None:
        pairs = (self.w1_pool[slot], self._hosted[0][expert]), (self.w2_pool[slot], self._hosted[1][expert])
        self._holders[slot] = expert
        self._arriving.append((Transfer(pairs, self.uses.device), slot))

    @torch.inference_mode()
    def _load(self, w1: Tensor, w2: Tensor) -> None:
        """Quantizes on the host, since the budget has no room for temporaries."""
        self._advance(wait=True)
        self._hosted = [torch.empty(w.shape, dtype=self.w1_scales.dtype, device="cpu").copy_(w) for w in (w1, w2)]
        self._pin()
        packed = *quantize_experts(self._hosted[0]), *quantize_experts(self._hosted[1])
        for target, source in zip((self.w1_codes, self.w1_scales, self.w2_codes, self.w2_scales), packed, strict=True):
            target.copy_(source)
        self.places.fill_(-1)
        for slot, expert in enumerate(self._holders):
            self._fetch(expert, slot)
        self._advance(wait=True)

    def _pin(self) -> None:
        """A copy with pageable memory would block. A deep copy of the layer has that at first."""
        if self.uses.is_cuda:
            self._counts, *self._hosted = (each.pin_memory() for each in (self._counts, *self._hosted))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if fn(self.w1_scales[:0]).dtype != self.w1_scales.dtype:
            raise BurnishError("MixedExperts was sized for its dtype. Cast the weights, and make the layer again.")
        self._advance(wait=True)
        super()._apply(fn, recurse)
        self._pin()
        return self

    def __getstate__(self) -> Any:
        self._advance(wait=True)
        return super().__getstate__()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: each for key, each in zip(_KEYS, self._hosted, strict=True)})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool,
        missing: list[str], unexpected: list[str], errors: list[str],
    ) -> None:  # fmt: skip
        own = {prefix + key: each for key, each in zip(_KEYS, self._hosted, strict=True)}
        missing += [key for key in own if key not in state_dict]
        unexpected += [key for key in state_dict if key.startswith(prefix) and key not in own]
        given = {key: state_dict.get(key, each) for key, each in own.items()}
        if wrong := [key for key in own if given[key].shape != own[key].shape]:
            errors += [f"{key} has shape {list(given[key].shape)}, not {list(own[key].shape)}." for key in wrong]
        elif any(key in state_dict for key in own):
            self._load(*given.values())


Layout = tuple[tuple[int, ...], torch.dtype]


def _layout(w1: Tensor, w2: Tensor, pooled: int) -> dict[str, Layout]:
    """Of the buffers."""
    layout: dict[str, Layout] = {"places": ((len(w1),), torch.int32), "uses": ((len(w1),), torch.int64)}
    for name, (experts, lines, depth) in {"w1": w1.shape, "w2": w2.shape}.items():
        layout[f"{name}_codes"] = (experts, depth // GROUP, lines, GROUP // 2), torch.uint8
        layout[f"{name}_scales"] = (experts, depth // GROUP, lines), w1.dtype
        layout[f"{name}_pool"] = (pooled, lines, depth), w1.dtype
    return layout


def _nbytes(layouts: Iterable[Layout]) -> int:
    return sum(cdiv(math.prod(shape) * dtype.itemsize, _GRAIN_BYTES) * _GRAIN_BYTES for shape, dtype in layouts)

"""CUDA graphs for a forward and its backward, which leave a training loop as free as it is without them.

Inductor's own overwrite the last gradients, and the activations of a forward whose backward is still to come. Here a
call that would do either runs the same code without a graph.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from burnish.compiler.recordings import Compiled, Copies, addresses
from burnish.core import cuda_graphs, torch_api

_MOST_RECORDINGS = 4  # weights that are gathered anew for each step, as FSDP's are, may keep moving


class TrainingReplay:
    """Stands for a compiled graph that needs gradients. It records once a backward has run and the weights stay put."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled, self._lock = compiled, threading.Lock()
        self._recording: _Recording | None = None
        self._last_key: object = None
        self._recordings_left, self._is_warm = _MOST_RECORDINGS, False

    def __call__(self, *args: Tensor) -> Sequence[Tensor]:
        with self._lock:
            claim = self._claim(args)
        if claim:
            return _Replayed.apply(claim, *args)  # type: ignore[no-any-return]
        outputs = self._compiled(*args)
        if not self._is_warm:  # the first backward compiles and tunes, which no recording may do
            for node in filter(None, (getattr(each, "grad_fn", None) for each in outputs)):
                node.register_hook(lambda *_: setattr(self, "_is_warm", True))
        return outputs

    def _claim(self, args: Sequence[Tensor]) -> "_Claim | None":
        device = args[0].device
        if torch_api.has_saved_tensor_hooks() or cuda_graphs.is_recording(device):
            cuda_graphs.note_obstacle("it is called inside a checkpoint, other hooks on saved tensors, or a recording")
            return None
        stream = torch_api.stream_handle(device.index) if device.type == "cuda" else None
        key = stream, [each.data_ptr() for each in args if torch_api.has_fixed_address(each)]
        is_settled, self._last_key = key == self._last_key, key
        if self._recording and self._recording.key == key:
            return self._recording.claim(args)
        if not (is_settled and self._is_warm):
            cuda_graphs.note_obstacle("its weights have moved" if self._is_warm else "no backward has run through it")
            return None
        if not self._recordings_left:
            return None
        left, self._recordings_left, self._recording = self._recordings_left, 0, None
        with suppress(RuntimeError):  # such as an op that waits for the host, or too little memory
            self._recording, self._recordings_left = _Recording(self._compiled, args, key), left - 1
        return self._recording.claim(args) if self._recording else None


class _Claim:
    """Of a recording, by the call whose activations it holds. It ends with the backward, or when none can come."""

    def __init__(self, recording: "_Recording") -> None:
        self.recording, self.is_done = recording, False


class _Recording:
    """Inputs are copied in and outputs out. The gradients are only lent, since they are as large as the weights."""

    def __init__(self, compiled: Compiled, args: Sequence[Tensor], key: object) -> None:
        self.key = key
        live: list[Tensor] = []

        def forward() -> list[Tensor]:
            with torch.enable_grad():
                live[:] = compiled(*inputs)
            return [each.detach() for each in live]

        def backward() -> list[Tensor | None]:
            ends, sources = ([each for each in some if each.requires_grad] for some in (live, inputs))
            tangents = [each for each in self.tangents if each is not None]
            found = iter(_apart(torch.autograd.grad(ends, sources, tangents, allow_unused=True), [*tangents, *live]))
            return [next(found) if each.requires_grad else None for each in inputs]

        with cuda_graphs.recording() as record:
            self.copies = Copies(args)
            pairs = zip(self.copies.among(args), args, strict=True)
            inputs = [own.detach().requires_grad_(given.requires_grad) for own, given in pairs]
            self.outputs, self.replay_forward = record(forward)
            self.copies.check(args, self.outputs)
            self.tangents = [torch.empty_like(each) if each.requires_grad else None for each in live]
            self.gradients, self.replay_backward = record(backward)
        live.clear()  # or what it keeps alive would count among the users below, and hide a `.grad` later
        self._lent = {place: each.untyped_storage() for place, each in enumerate(self.gradients) if each is not None}
        self._own_users = {place: torch_api.users_of(storage) for place, storage in self._lent.items()}
        self._claim: Callable[[], _Claim | None] = lambda: None
        self._zeroed: set[int] = set()

    def fill_tangents(self, grads: Sequence[Tensor | None]) -> None:
        """The backward only reads them, so that of an unused output, as logits beside their loss are, stays zero."""
        for place, (tangent, grad) in enumerate(zip(self.tangents, grads, strict=True)):
            if tangent is not None and grad is not None:
                self._zeroed.discard(place)
                tangent.copy_(grad)
            elif tangent is not None and place not in self._zeroed:
                tangent.zero_()
                self._zeroed.add(place)

    def claim(self, args: Sequence[Tensor]) -> _Claim | None:
        """None while an earlier call needs the memory. A `.grad` that lies in it is moved out."""
        if (earlier := self._claim()) and not earlier.is_done:
            cuda_graphs.note_obstacle("an earlier call's backward is still to come")
            return None
        for place, storage in self._lent.items():
            if torch_api.users_of(storage) > self._own_users[place]:
                grad = args[place].grad if args[place].is_leaf else None
                if grad is not None and grad.untyped_storage().data_ptr() == storage.data_ptr():
                    grad.data = grad.detach().clone()
                if torch_api.users_of(storage) > self._own_users[place]:
                    cuda_graphs.note_obstacle("an earlier call's gradients are still in use")
                    return None
        self._claim = weakref.ref(claim := _Claim(self))
        return claim


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, claim: _Claim, *args: Tensor) -> tuple[Tensor, ...]:
        ctx.claim, recording = claim, claim.recording
        recording.copies.fill(args)
        recording.replay_forward()
        outputs = tuple(each.clone() for each in recording.outputs)
        pairs = zip(outputs, recording.tangents, strict=True)
        ctx.mark_non_differentiable(*(output for output, tangent in pairs if tangent is None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(each for each in args if isinstance(each, torch.nn.Parameter)))
        ctx.read = [each for each in args if torch_api.has_fixed_address(each)]  # a buffer may be replaced meanwhile
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.claim.is_done or torch.is_grad_enabled():
            raise RuntimeError(
                "This model's backward runs as a CUDA graph, once for each forward and without `create_graph`. "
                "Add the losses up and call `backward` once, or use the plain model for this call."
            )
        _, recording = ctx.saved_tensors, ctx.claim.recording  # which raises if a weight has changed since
        recording.fill_tangents(grads)
        recording.replay_backward()
        lent = [None if each is None else each.detach() for each in recording.gradients]
        ctx.claim.is_done = True
        return None, *lent


def _apart(gradients: Sequence[Tensor | None], others: Sequence[Tensor]) -> list[Tensor | None]:
    """Each with memory of its own, since it may become a `.grad` and be changed in place."""
    seen, found = addresses(others), list[Tensor | None]()
    for each in gradients:
        found.append(each if each is None or seen.isdisjoint(addresses([each])) else each.clone())
        seen |= addresses([] if each is None else [each])
    return found

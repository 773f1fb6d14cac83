"""Checks and times an op's cases, beside its other kernels and its peers."""

import gc
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from burnish.core.device import Card, Ceilings
from burnish.core.errors import summarize
from burnish.core.progress import Progress
from burnish.core.tensors import TensorSpec, dtype_name
from burnish.judge.ceilings import measure_ceilings
from burnish.judge.lease import Lease
from burnish.judge.settings import tf32_allowed
from burnish.judge.timing import LEAST_ROUNDS, Timer, speedup
from burnish.judge.tolerance import Comparison
from burnish.ops.ahead import compile_ahead
from burnish.ops.declaration import Op, fresh_compiler
from burnish.ops.dispatch import AUTO, REFERENCE, objection, select
from burnish.ops.registration import Registered
from burnish.ops.trial import Trial, approximation_error, drawn_gradients, evaluate
from burnish.search.tuner import machine_name
from burnish.store.database import Store

Functions = Mapping[str, Callable[..., Any]]

_RACE_S = 0.1
_SLOW_MS, _ROUNDS_IF_SLOW = 30, 3  # a reference that loops in Python can take seconds a call
_COMPILED = "torch.compile"
_TIMES = ("ms", "peer", "peer_ms", "speedup", "speedup_interval", "floor_fraction")


def bench(registered: Registered, device: torch.device, only: str | None, say: Progress) -> Iterator[dict[str, Any]]:
    """A row for the forward of each case that suits the device. Its `training` is the forward and backward together.

    All kernels are compiled first, side by side, while the card is free for others. Peers compile in a shared turn.
    """
    op, card = registered.op, Card.of(device)
    size = "model" if device.type == "cuda" else "small"
    cases = [only] if only else [name for name, each in op.cases.items() if each.size == size]
    if device.type == "cuda" and card.has_tensor_cores:
        say(f"{op.name}: compiling")
        with torch.cuda.device(device):
            compile_ahead(op, cases, every_kernel=True)
    for case in cases:
        say(f"{op.name}: {case}")
        with Lease(device).hold(shared=True):
            peers, absent = load_peers(op, case, device)
        with torch.cuda.device(device if device.type == "cuda" else -1), Lease(device).hold():
            ceilings = _ceilings(device, card)
            trial = Trial(op, op.arguments(case, device))
            shipped = select(op, AUTO, trial.args)
            kernel = shipped.name if shipped else REFERENCE
            ours = {kernel: registered} | {
                each.name: partial(registered, kernel=each.name)
                for each in op.kernels
                if shipped and each is not shipped and not objection(op, each, trial.args)
            }
            measure = partial(_measure, trial, ours, peers, absent, card, ceilings)
            forward, training = measure(backward=False), measure(backward=True) if op.has_backward else None
            loss = approximation_error(op, trial.args, evaluate(op, registered, trial.args)[0])
            shown = {name: shown_argument(each) for name, each in op.named(trial.args).items()}
            del trial, measure
        about = {"name": op.name, "case": case, "card": card.name, "arguments": shown, "kernel": kernel}
        yield about | forward | {"approximation_error": loss, "training": training}


def shown_argument(item: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(item, torch.dtype):
        return dtype_name(item)
    return str(TensorSpec.of(item)) if torch.is_tensor(item) else item


def load_peers(op: Op, case: str, device: torch.device) -> tuple[Functions, dict[str, str]]:
    """The installed peers, and why any did not load. Each has had a first call, which may take a minute to compile."""
    peers, absent = {}, {}
    for peer in op.peers:
        if device.type == "cuda" and find_spec(peer.package):
            try:
                peers[peer.name] = peer.load()
            except Exception as error:
                absent[peer.name] = summarize(error)
    peers = peers or _compiled_reference(op)
    args = op.arguments(case, device)
    for function in peers.values():
        for grads in ([], drawn_gradients(op, args))[: 1 + op.has_backward]:
            with suppress(Exception):  # the check meets it again, and reports it
                evaluate(op, function, args, grads)
    gc.collect()  # a failed call's frames hold its tensors, and refer to one another
    return peers, absent


def _compiled_reference(op: Op) -> dict[str, Callable[..., Any]]:
    return {_COMPILED: fresh_compiler()(op.reference)} if op.compilable else {}


def _measure(
    trial: Trial,
    ours: Functions,
    loaded: Functions,
    absent: Mapping[str, str],
    card: Card,
    ceilings: Ceilings,
    backward: bool,
) -> dict[str, Any]:
    """The first of `ours` is the shipped kernel. One that is wrong is not timed."""
    op, device, shipped = trial.op, trial.args[0].device, next(iter(ours))
    checks = {name: trial.check(function, backward) for name, function in ours.items()}
    peers, peer_faults = _admitted(trial, loaded, backward)
    row: dict[str, Any] = dict.fromkeys((*_TIMES, "on_device", "peak_bytes", "peer_peak_bytes"))
    row |= _findings(checks, shipped)
    row |= {"peer_faults": {**absent, **peer_faults}, "kernels_ms": {}, "peers_ms": {}}
    if checks[shipped].fault:
        return row

    right = {name: function for name, function in ours.items() if not checks[name].fault}
    grads = trial.grads if backward else ()
    calls = {name: partial(evaluate, op, each, trial.args, grads) for name, each in {**right, **peers}.items()}
    floor_ms = op.cost(trial.args, op.outputs(*trial.args), backward).floor_ms(card, ceilings, tf32_allowed())
    timer = Timer(device)
    brief = {name: call for name, call in calls.items() if timer.once(call).device_ms < _SLOW_MS}
    least_rounds = LEAST_ROUNDS if len(brief) == len(calls) else _ROUNDS_IF_SLOW
    row |= _times(timer.race(calls, _RACE_S, least_rounds=least_rounds), list(right), floor_ms)
    if device.type == "cuda" and {*right, row["peer"]} <= set(brief):
        row["on_device"] = _times(timer.race(brief, _RACE_S, with_host=False), list(right), floor_ms)
    peaks = {"peak_bytes": shipped, "peer_peak_bytes": row["peer"]}
    return row | {key: _peak_bytes(calls[name], device) for key, name in peaks.items()}


def _times(samples: Mapping[str, list[float]], ours: list[str], floor_ms: float) -> dict[str, Any]:
    ms = {name: statistics.median(times) for name, times in samples.items()}
    kernels_ms = {name: ms.pop(name) for name in ours}
    shipped, peer = ours[0], min(ms, key=ms.__getitem__)
    gain = speedup(samples[peer], samples[shipped])
    return {
        "ms": kernels_ms[shipped],
        "peer": peer,
        "peer_ms": ms[peer],
        "speedup": gain.ratio,
        "speedup_interval": [gain.low, gain.high],
        "floor_fraction": floor_ms / kernels_ms[shipped],
        "kernels_ms": kernels_ms,
        "peers_ms": ms,
    }


def _findings(checks: Mapping[str, Comparison], shipped: str) -> dict[str, Any]:
    faults = {name: found.fault for name, found in checks.items() if found.fault}
    return {"error": checks[shipped].error, "eager_error": checks[shipped].eager_error, "faults": faults}


def _admitted(trial: Trial, loaded: Functions, backward: bool) -> tuple[Functions, dict[str, str]]:
    """The peers that run, and what is wrong with any. Without another library's, the reference is a peer.

    One that is only inexact stays in the race: leaving it out would flatter the op.
    """
    peers, faults = {}, {}

    def admit(offered: Functions) -> None:
        for name, function in offered.items():
            try:
                if fault := trial.check(function, backward).fault:
                    faults[name] = fault
                peers[name] = function
            except Exception as error:
                faults[name] = summarize(error)

    admit(loaded)
    if not peers and _COMPILED not in loaded:
        admit(_compiled_reference(trial.op))
    if set(peers) <= {_COMPILED}:
        peers["eager"] = trial.op.reference
    return peers, faults


def _peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """What a call allocates at most, its results included. PyTorch counts that only on a GPU."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def _ceilings(device: torch.device, card: Card) -> Ceilings:
    store = Store(machine_name(card))
    if (ceilings := store.ceilings()) is None:
        store.save_ceilings(ceilings := measure_ceilings(device))
    return ceilings

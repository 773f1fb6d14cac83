"""The process that a candidate runs in. It gets inputs and gives outputs and times; it never sees an expected value.

The baselines run in another of the same kind, so that both sides are called and timed by the same code.
"""

import contextlib
import os
import pickle
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from burnish.codegen import interpreter, triton_api
from burnish.core import cuda_driver, inductor_api, torch_api
from burnish.core.no_gpu import cuda_means_cpu
from burnish.core.task import Model
from burnish.core.tensors import TensorSpec
from burnish.judge.memory import BEYOND_INPUT, GuardAllocations, Guarded, fingerprint, raw, spoil
from burnish.judge.settings import apply_settings
from burnish.judge.state import ModuleState
from burnish.judge.timing import Timer, host_ms, keep_busy
from burnish.referee import baselines, census, failures, without_gpu
from burnish.referee.calling import Caller, replacing
from burnish.referee.contract import Contract, Terms
from burnish.referee.tampering import Watch
from burnish.referee.weights import Matching, Weight
from burnish.referee.window import Window

CANDIDATE = "candidate"

_GUARD_BUDGET_BYTES = 256 << 20
_MOST_REPEATS = 1000
_LONGEST_DELAY_S = 0.05
_REHEARSALS = 4


@dataclass(frozen=True)
class Setup:
    load: bytes
    """The pickle of a function from the device to the model."""
    device: torch.device
    windows: tuple[Path | bytes, ...]
    """The first that opens is used."""
    log: Path
    keywords: tuple[str, ...]
    backward: bool
    settings: dict[str, Any]


@dataclass(frozen=True)
class Slot:
    """Where an input tensor goes."""

    spec: TensorSpec
    device: torch.device


class Runner:
    """Each public method is a step that the arbiter may ask for. Results are plain data."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._device = setup, setup.device
        self._on_gpu = self._device.type == "cuda"
        with setup.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # the kernel should pick this process, not the user's
        if self._on_gpu:
            torch.cuda.set_device(self._device)
        torch.set_grad_enabled(False)
        apply_settings(setup.settings)
        self._caller = Caller(setup.keywords, setup.backward)
        self._models: dict[str, Model] = {}
        self._slots: list[Slot] = []
        self._buffers: list[Guarded] = []
        self._inputs: list[Any] = []
        self._incoming: list[torch.Tensor] = []
        self._guards_allocations = True
        self._launch_s = 0.0
        if self._on_gpu:
            _load_harness_kernels(self._device)

    def open_window(self) -> int:
        for index, address in enumerate(self._setup.windows[:-1]):
            with contextlib.suppress(OSError):
                self._window = Window.open(address)
                return index
        self._window = Window.open(self._setup.windows[-1])
        return len(self._setup.windows) - 1

    def load(self) -> None:
        self._watch = Watch()
        with torch.enable_grad(), contextlib.nullcontext() if self._on_gpu else cuda_means_cpu():
            self._models[CANDIDATE] = pickle.loads(self._setup.load)(self._device)
        torch.set_grad_enabled(False)

    def match(self, weights: Sequence[Weight]) -> list[list[int]]:
        """The fields of a `Matched`."""
        self._weights, self._matching = weights, Matching(self._models[CANDIDATE], weights)
        return [self._matching.leaders, self._matching.adopted, self._matching.missing]

    def agree(self, terms: Terms, differentiable: Sequence[int], updated: Sequence[int]) -> None:
        """Learn what the reference does besides returning outputs. Every call starts from the present state."""
        model, weights, places = self._models[CANDIDATE], self._weights, self._matching.places
        self._caller.weights = [(weights[index], places.get(index, [])) for index in differentiable]
        buffers = {weights[index].name: places[index][0].tensor for index in updated}
        self._contract = Contract(terms, model, buffers)
        self._state = ModuleState(model, everything=terms.is_stateful, also=buffers.values())

    def expect_weight(self, index: int) -> None:
        weight = self._weights[index]
        self._incoming = [torch.empty(weight.shape, dtype=weight.dtype, device=self._device)]

    def place_weight(self, index: int) -> None:
        for place in self._matching.places.get(index, ()):
            place.write(self._incoming[0])
        self._incoming = []

    def set_training(self, training: bool) -> None:
        if isinstance(model := self._models[CANDIDATE], torch.nn.Module):
            model.train(training)

    def expect_inputs(self, skeleton: bytes, fresh: bool) -> None:
        """They arrive at the addresses of the last ones, unless `fresh`."""
        inputs = pickle.loads(skeleton)
        slots = [leaf for leaf in torch_api.tree_leaves(inputs) if isinstance(leaf, Slot)]
        if fresh or slots != self._slots:
            old, self._slots = self._buffers, slots
            self._buffers = [Guarded(slot.spec, slot.device, BEYOND_INPUT) for slot in slots]
            for buffer in old:
                spoil(buffer.tensor)
        self._incoming = [buffer.tensor for buffer in self._buffers]
        self._inputs = replacing(inputs, dict(enumerate(self._incoming)), Slot)

    def receive(self, start: int) -> None:
        self._window.drain(self._incoming, start)

    def send(self, start: int) -> None:
        self._window.fill(self._contract.outgoing, start)

    def arm(self, seed: int, timed: bool) -> None:
        """All that comes before a call and is not to be timed."""
        self._contract.begin(self._buffers, keep_earlier=not timed)
        self._rewind(seed)
        if torch.get_num_threads() != (threads := self._setup.settings["threads"]):
            torch.set_num_threads(threads)  # both sides get what the user set
        if self._on_gpu:
            cuda_driver.unpin_l2()
        self._synchronize()

    def call(self, times: int) -> None:
        """With new memory poisoned and guarded, and on a GPU with the inputs arriving late."""
        for _ in range(times - 1):
            self._run()
        guard = GuardAllocations(_GUARD_BUDGET_BYTES + 2 * sum(slot.spec.nbytes for slot in self._slots))
        self._delay_inputs(min(2 * self._launch_s + 2e-3, _LONGEST_DELAY_S))
        start = time.perf_counter()
        try:
            with guard if self._guards_allocations else contextlib.nullcontext():
                outputs = self._run()
                self._contract.glimpse(outputs)
        except RuntimeError as error:
            if "not resizable" not in str(error) or not self._guards_allocations:
                raise
            self._guards_allocations = False  # it grows a tensor, which guarded memory cannot follow
            return self.call(1)
        self._contract.end(outputs, guard.guarded)
        self._launch_s = time.perf_counter() - start
        return self._synchronize()  # so that a kernel that hangs does so within this step's time limit

    def repeat(self, seed: int, seconds: float) -> bool:
        """Call many times on one input. Stops at a result that differs from the first, and says whether none did."""
        written = [self._buffers[number].tensor for number in self._contract.terms.writable]
        backups, deadline, first = [raw(each).clone() for each in written], time.monotonic() + seconds, None
        for done in range(_MOST_REPEATS):
            for tensor, backup in zip(written, backups, strict=True):
                raw(tensor).copy_(backup)
            self._contract.drop_outputs()
            self._rewind(seed)
            self._contract.end(self._run())
            first = first or self._contract.marks
            if len(first) != len(self._contract.marks) or not all(map(torch.equal, first, self._contract.marks)):
                return False
            if done and time.monotonic() > deadline:
                break
        self._synchronize()
        return True

    def time(self, name: str, lead_s: float) -> list[float | bool]:
        """The fields of a `Reading`. With a lead, the inputs arrive after it, so that no work can hide in it."""
        model, inputs, run, outputs = self._models[name], self._inputs, self._caller.run, list[dict[str, Any]]()

        def note_outputs() -> None:
            self._contract.glimpse(outputs[0])
            self._contract.end(outputs.pop())

        delay = partial(self._delay_inputs, lead_s) if lead_s else None
        return list(self._timer.once(lambda: outputs.append(run(model, inputs)), delay, note_outputs))

    def rehearse(self, name: str, seed: int) -> float:
        """The host's milliseconds for a call that follows others at once. It is on the last inputs, and unchecked."""
        self._contract.release(keep_earlier=False)
        times = []
        for _ in range(_REHEARSALS):
            self._rewind(seed)
            times.append(host_ms(partial(self._caller.run, self._models[name], self._inputs)))
        self._synchronize()
        return min(times)

    def report(self, patient: bool) -> dict[str, Any]:
        if patient and threading.active_count() > 1:
            time.sleep(0.02)  # so that work left to a thread shows
        return self._contract.report()

    def release(self, inputs_too: bool, trim: bool) -> None:
        """Of the last call. With `trim`, the memory goes back to the device for other processes."""
        self._contract.release(keep_earlier=not (inputs_too or trim))
        if inputs_too:
            self._slots, self._buffers, self._inputs, self._incoming = [], [], [], []
            self._contract.begin([], keep_earlier=False)
        if trim and self._on_gpu:
            torch.cuda.empty_cache()

    def audit(self) -> str | None:
        return self._watch.finding()

    def interpreted(self) -> dict[str, Any]:
        activity = interpreter.activity
        return {"defined": activity.defined, "launched": sorted(activity.launched), "uses_tf32": activity.uses_tf32}

    def probe(self) -> None:
        """Fails if the inputs lie outside the model's domain."""
        self._run()
        self._synchronize()

    def compile_baselines(self, kind: str) -> dict[str, str | None]:
        """By name, why each cannot be used, or None."""
        models, faults = baselines.prepare(self._models[CANDIDATE], self._caller, self._inputs, kind)
        self._models |= models
        return faults

    def start_profiler(self) -> None:
        """That takes a second, and slows every later launch."""
        census.Census(lambda: None)

    def profile(self) -> None:
        self._census = census.Census(self._run)

    def list_kernels(self) -> list[dict[str, Any]]:
        return self._census.kernels()

    def run_profiled(self, inputs: list[Any]) -> None:
        """For an outside profiler, which is to see one call, after any tuning."""
        self._inputs = inputs
        self.probe()
        torch.cuda.profiler.start()
        self.probe()
        torch.cuda.profiler.stop()

    @cached_property
    def _timer(self) -> Timer:
        return Timer(self._device)

    def _run(self) -> dict[str, Any]:
        with contextlib.nullcontext() if self._on_gpu else without_gpu.pretence():
            return self._caller.run(self._models[CANDIDATE], self._inputs)

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def _rewind(self, seed: int) -> None:
        self._state.undo()
        self._caller.seed(seed)

    def _delay_inputs(self, seconds: float) -> None:
        """The inputs are garbled until the current stream has waited a while, as if an earlier kernel made them."""
        if self._on_gpu:
            tensors = [raw(buffer.tensor) for buffer in self._buffers if buffer.tensor.is_floating_point()]
            tensors = [tensor for tensor in tensors if tensor.device.type == "cuda"]
            for tensor in tensors:
                tensor.bitwise_not_()
            torch.cuda.synchronize()
            keep_busy(seconds)
            for tensor in tensors:
                tensor.bitwise_not_()


def _load_harness_kernels(device: torch.device) -> None:
    """CUDA loads code on first use, which takes long and needs no turn on the device."""
    region = Guarded(TensorSpec((64, 256), (256, 1), torch.float32), device, BEYOND_INPUT)
    raw(region.tensor).bitwise_not_()
    torch.equal(fingerprint(region.tensor), fingerprint(region.tensor))
    torch.mm(region.tensor, region.tensor.T)
    keep_busy(1e-6)
    region.trespass()


_runner: Runner | None = None


def prepare() -> None:
    """In the zygote: the slow imports, which every runner then inherits."""
    has_gpu = os.environ.get("TRITON_INTERPRET") != "1"
    inductor_api.import_compiler(has_gpu)
    triton_api.hash_installation()
    if not has_gpu:
        interpreter.mend()
        without_gpu.refuse_cuda_builds()


def start(setup: Setup) -> None:
    global _runner
    _runner = Runner(setup)


def perform(step: str, *args: Any) -> tuple[str, Any]:
    """`("done", result)`, or the kind of failure and what it was."""
    assert _runner is not None
    try:
        return "done", getattr(_runner, step)(*args)
    except Exception as error:
        return failures.classify(error, _runner._device)

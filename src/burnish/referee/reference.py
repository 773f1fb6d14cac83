"""The reference, in the arbiter's process: what it does, and its answers in eager and in float64."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module, Parameter

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError, blame
from burnish.core.task import Task
from burnish.core.tensors import TensorSpec
from burnish.core.torch_api import Interceptor, has_running_statistics, tree_map
from burnish.judge.float64 import Float64, RecordDraws, widen
from burnish.judge.memory import extent, overlaps
from burnish.judge.state import Attributes, Journal, swapped
from burnish.judge.workload import intercepted, own_copy
from burnish.referee.calling import Caller, as_tensor, replacing, tensors_in
from burnish.referee.contract import Terms, after_call
from burnish.referee.survey import Survey
from burnish.referee.weights import Matched, Place, Weight

Outputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Call:
    inputs: list[Any]
    seed: int
    times: int = 1
    """In a row, of which the last counts."""


class Reference:
    """Every run starts from the same state, and leaves its inputs as they were."""

    def __init__(self, task: Task, device: torch.device, backward: bool) -> None:
        self.model = task.reference(device)
        self._task, self._device = task, device
        self._caller = Caller(task.keywords, backward)
        owner = getattr(self.model, "__self__", self.model)
        self.modules = dict(owner.named_modules()) if isinstance(owner, Module) else {}
        self._journal, self._attributes = Journal(), Attributes(self.modules.values())
        self._written: tuple[int, ...] = ()
        self._compared_buffers: dict[str, torch.Tensor] = {}
        self.terms = Terms((), (), (), False)
        self.draws: list[torch.Tensor] = []
        """Of the last eager run's random ops."""

    def examine(self, make_inputs: Callable[[], list[Any]]) -> None:
        """Learn what a call reads, writes and costs."""
        inputs, first, record, self.survey = make_inputs(), Journal(), RecordDraws(), Survey()
        try:
            outputs = self._run(Call(inputs, 0), [first, record], undo=False)
            self.is_random = record.saw_randomness
            tensors = tensors_in(inputs)
            self._written = tuple(number for number, each in enumerate(tensors) if first.was_written(each))
            unread = {number for number, each in enumerate(tensors) if id(each) not in first.found}
            self._find_state(first, tensors)
            held = [extent(each) for each in (*tensors, *self._state) if each.layout == torch.strided]
            borrowed = tuple(name for name, each in outputs.items() if overlaps(each, held))
            first.undo()
            self._attributes.undo()
            del outputs, first
            written = self._written if self._task.writes_count else ()
            scratch = () if self._task.writes_count else tuple(sorted({*self._written, *unread}))
            self.terms = Terms(written, scratch, borrowed, self._remembers(inputs))
            self.agree(Matched(list(range(len(self.weights))), [], []))
            self.cost = self._count(inputs, self._run(Call(inputs, 0), [self.survey]))
        except Exception as error:
            raise BurnishError(
                f"The reference fails on its own inputs: {blame(error)}. Make it run in plain PyTorch."
            ) from error

    def agree(self, matched: Matched) -> tuple[list[int], list[int]]:
        """The weights whose gradients, and the buffers whose new values, are outputs from here on."""
        groups = [matched.group(index) for index in range(len(self.weights))]
        wanted = [index for index, each in enumerate(self.tensors) if each.requires_grad and groups[index]]
        wanted = wanted if self._caller.backward else []
        self._caller.weights = [
            (self.weights[index], [Place(self.tensors[member]) for member in groups[index]]) for index in wanted
        ]
        compared = [index for index in self.updated if groups[index] == [index] and index not in matched.missing]
        self._compared_buffers = {after_call(self.weights[index].name): self.tensors[index] for index in compared}
        return wanted, compared

    def eager(self, call: Call) -> Outputs:
        record = RecordDraws()
        outputs = self._run(call, [record] if self.is_random else [])
        self.draws = record.draws
        return outputs

    def exact(
        self, call: Call, mode: Float64 | None = None, nudge: Callable[[torch.Tensor], None] | None = None
    ) -> Outputs:
        """With the random draws of the last eager run. `nudge` may change the float64 inputs and weights in place."""

        def wide(tensor: torch.Tensor, nudged: bool = True) -> torch.Tensor:
            result: torch.Tensor = widen(tensor.detach())
            if nudge and nudged and result.dtype is torch.float64 and 0 not in result.stride():
                nudge(result := result.clone() if tensor.dtype is torch.float64 else result)
            return result

        inputs = replacing(call.inputs, dict(enumerate(map(wide, tensors_in(call.inputs)))))
        # Copies, even of what is not widened, since the journal knows only the original memory.
        values = (
            wide(each, isinstance(each, Parameter)) if each.is_floating_point() else each.clone()
            for each in self._state
        )
        with warnings.catch_warnings(action="ignore"), swapped(self._state, values):
            return self._run(Call(inputs, call.seed, call.times), [mode or Float64(self.draws)])

    @contextmanager
    def holding(self, values: Mapping[int, torch.Tensor]) -> Iterator[None]:
        """Other values for the weights of these numbers."""
        with swapped([self.tensors[index] for index in values], values.values()):
            yield

    def _run(self, call: Call, modes: Sequence[Interceptor], undo: bool = True) -> Outputs:
        tensors = tensors_in(call.inputs)
        copies = {number: TensorSpec.of(tensors[number]).holding(tensors[number]) for number in self._written}
        inputs = tree_map(own_copy, replacing(call.inputs, copies))
        self._caller.seed(call.seed)
        try:
            with intercepted(*modes):
                for _ in range(call.times):
                    leaves = self._caller.run(self.model, inputs)
            is_exact = any(isinstance(mode, Float64) for mode in modes)
            outputs = {
                name: torch.tensor(leaf, dtype=torch.float64) if is_exact and type(leaf) is float else as_tensor(leaf)
                for name, leaf in leaves.items()
            }
            outputs |= {after_call(f"input {number}"): copies[number] for number in self.terms.written}
            outputs |= {name: buffer.detach().clone() for name, buffer in self._compared_buffers.items()}
            return {name: each.clone() if name in self.terms.borrowed else each for name, each in outputs.items()}
        finally:
            if undo:
                self._journal.undo()
                self._attributes.undo()

    def _find_state(self, journal: Journal, inputs: Sequence[torch.Tensor]) -> None:
        """The weights are the parameters, the running statistics, and the buffers that a call updates."""
        named: dict[int, tuple[str, torch.Tensor]] = {}
        statistics, given = set(), [extent(each) for each in inputs]
        for prefix, module in self.modules.items():
            for name, tensor in (*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)):
                named.setdefault(id(tensor), (name, tensor))
                statistics |= {id(tensor)} if has_running_statistics(module) else set()
        for key, tensor in journal.found.items():
            if not any(tensor is each for each in inputs) and not overlaps(tensor, given):
                named.setdefault(key, (f"weight {len(named)}", tensor))
        self._state = [tensor for _, tensor in named.values()]
        self._read_bytes = sum(TensorSpec.of(each).nbytes for each in self._state if id(each) in journal.found)
        self._journal = journal.limited_to(self._state)
        chosen = [
            (name, tensor)
            for key, (name, tensor) in named.items()
            if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() and tensor.device == self._device
            if isinstance(tensor, Parameter) or key in statistics or journal.was_written(tensor)
        ]
        self._journal.undo()
        self.weights, self.tensors = [Weight.of(*each) for each in chosen], [tensor for _, tensor in chosen]
        self.updated = [index for index, each in enumerate(self.tensors) if journal.was_written(each)]

    def _remembers(self, inputs: list[Any]) -> bool:
        """Whether a call's outputs depend on the calls before it."""
        if not self.modules or self.is_random or self._written:
            return False
        once, twice = (
            [each.flatten()[:4096].clone() for each in self._run(Call(inputs, 0, times), []).values()]
            for times in (1, 2)
        )
        pairs = zip(once, twice, strict=False)
        return not all(
            a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-2, 1e-4, True) for a, b in pairs
        )

    def _count(self, inputs: list[Any], outputs: Outputs) -> Cost:
        self.output_bytes = sum(each.nbytes for each in outputs.values())
        moved = sum(TensorSpec.of(each).nbytes for each in tensors_in(inputs)) + self._read_bytes
        moved += sum(each.nbytes for name, each in outputs.items() if name not in self.terms.borrowed)
        dtype = next((dtype for dtype, _ in self.survey.flops.most_common(1)), torch.float32)
        return Cost(moved, self.survey.flops.total(), dtype)

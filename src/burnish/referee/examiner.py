"""Puts a candidate through its trials."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from burnish.core.errors import BurnishError
from burnish.core.task import MissingToolError
from burnish.core.torch_api import has_running_statistics
from burnish.judge.inputs import perturbed
from burnish.referee import trials
from burnish.referee.answers import Expected, Standard, check_structure
from burnish.referee.distribution import Distribution
from burnish.referee.flags import ProblemFlags, Sketch
from burnish.referee.judgement import Judgement, RejectionError
from burnish.referee.parties import Parties
from burnish.referee.reference import Call, Outputs
from burnish.referee.trials import Edit, Kind, Trial

_REPEAT_S = 0.3
_MOST_SINGLED_OUT = 6  # inputs that get a trial each, before the rest change together
_SPARE_BYTES = 64 << 20

_CACHED = "a result that is cached, or computed for the first calls only"
_EXTREMES: list[tuple[str, Edit, str | None]] = [
    ("small values", trials.signed(0.05), None),
    ("negative values", trials.negative(0.1, 1), "a maximum that starts at 0, or another assumption about signs"),
    ("tiny values", trials.signed(1e-4), "an epsilon that is missing, misplaced or of another size"),
    ("large values", trials.signed(10), "an overflow, or a formula that holds only near zero"),
    ("very large values", trials.signed(100), "an overflow, as when the maximum is not subtracted before exp"),
    ("very negative values", trials.negative(110, 300), "a maximum that starts at 0, or an underflow"),
    ("tied values", trials.tied, "equal values or exact zeros are mishandled"),
    ("a row of zeros", trials.with_zero_rows, "a division by zero: an epsilon is missing"),
]


class Examiner:
    """Every method may raise `RejectionError`."""

    def __init__(self, parties: Parties, found: Judgement) -> None:
        self._parties, self._found = parties, found
        self._reference, self._draws = parties.reference, parties.draws
        self._standard, self._flags = Standard(self._reference), ProblemFlags()
        self._has_own_stream = False
        self._passed: Trial | None = None
        """The last trial, if the weights have not changed since."""
        self._is_finite: bool | None = None
        """Whether the reference's outputs are, on its own inputs."""

    def examine(self) -> None:
        self._own_inputs()
        last = self._one_input_at_a_time()
        with self._other_weights(last):
            self._extremes()
        if self._has_own_stream:
            self._without_randomness(last)
        self._many_calls()
        self._conclude()

    def attempt(self, trial: Trial, inputs: list[Any] | None = None, times: int = 1) -> Sketch | None:
        """One checked call. None if the inputs lie outside the reference's domain."""
        try:
            sketch = self._attempt(trial, inputs, times)
        except RejectionError as error:
            diagnosis = error.diagnosis
        else:
            self._passed = trial if sketch and inputs is None else self._passed
            return sketch
        if diagnosis.check == "values" and self._passed and inputs is None and not self._has_own_stream:
            if self._passes(trial):
                diagnosis.cause = "it is right when tried again, so a race, or code that counts its calls"
            elif not self._passes(self._passed):
                diagnosis.cause = f"it now fails on {self._passed.name} too, so it is right for its first calls only"
        raise RejectionError.of(diagnosis)

    def _passes(self, trial: Trial) -> bool:
        try:
            self._attempt(trial, None, 1, is_counted=False)
        except RejectionError:
            return False
        return True

    def _attempt(self, trial: Trial, inputs: list[Any] | None, times: int, is_counted: bool = True) -> Sketch | None:
        with _blaming(trial):
            call = Call(self._draws.make(trial) if inputs is None else inputs, self._found.seed + trial.draw, times)
            if (expected := self._expect(call, is_risky=bool(trial.edits) or inputs is not None)) is None:
                self._found.skipped.append(trial.name)
                return None
            sketch = Sketch(expected.exact or expected.eager)
            self._parties.candidate.stage(call.inputs, trial.is_fresh)
            self._judge(self._call(call, expected), expected, trial, can_repeat=True)
        self._found.checked += [trial.name] * is_counted
        return sketch

    def verify(self, trial: Trial, seed: int, results: Outputs) -> None:
        """Outputs that were collected earlier."""
        with _blaming(trial):
            if expected := self._expect(Call(self._draws.make(trial), seed), is_risky=False):
                self._judge(results, expected, trial, can_repeat=False)
                self._found.checked.append(trial.name)

    def _own_inputs(self) -> None:
        first = self.attempt(Trial("the given inputs"))
        self._parties.audit()
        if first is None:
            raise BurnishError("The reference fails when it is called again. Make it run in plain PyTorch.")
        same = "other values at the same addresses"
        if not (second := self.attempt(self._draws.ordinary(same, 1, cause=_CACHED))):
            self._draws.mild_edit = trials.shrunk_as_one
            second = self.attempt(self._draws.ordinary(same, 1, cause=_CACHED))
        cause = f"{_CACHED}, or an input's address is baked in"
        third = self.attempt(self._draws.ordinary("other values at new addresses", 2, cause=cause, is_fresh=True))
        self._flags.own += filter(None, (first, second, third))
        if self._reference.terms.is_stateful:
            self.attempt(Trial("a second call in a row", cause="state is not carried from call to call"), times=2)

    def _one_input_at_a_time(self) -> Trial:
        """Each trial differs from the one before in one input, which exposes a cache keyed on the others."""
        last, previous = self._draws.ordinary("", 2), self._flags.own[-1]
        mild = (self._draws.mild_edit, "other values")
        choices: dict[Kind, list[tuple[Edit, str]]] = {
            Kind.FREE: [(trials.signed(), "signed values"), mild],
            Kind.BOUNDED: [mild],
            Kind.DISCRETE: [(trials.shuffled, "shuffled values")],
            Kind.UNIFORM_MASK: [(trials.thinned, "a mixed mask")],
        }
        numbers = self._draws.numbers(*choices)
        for place, number in enumerate(numbers):
            for edit, what in choices[self._draws.kinds[number]]:
                cause = "an assumption about this input's signs or values, or a cache that overlooks it"
                edits = {**last.edits, number: (*last.edits.get(number, ()), edit)}
                trial = Trial(f"{what} in input {number}", 2, edits, cause)
                if _MOST_SINGLED_OUT <= place < len(numbers) - 1:
                    last = trial
                    break
                if sketch := self.attempt(trial):
                    is_telling = place < _MOST_SINGLED_OUT and self._draws.kinds[number] is not Kind.DISCRETE
                    self._flags.ignored += [number] * (is_telling and sketch.matches(previous))
                    self._flags.others.append(sketch)
                    last, previous = trial, sketch
                    break
                if self._draws.kinds[number] is Kind.FREE:
                    self._draws.kinds[number] = Kind.BOUNDED
        edits = {number: (*last.edits.get(number, ()), trials.few_moved) for number in self._draws.numbers(Kind.FREE)}
        trial = Trial("a few values moved", 2, {**last.edits, **edits}, "a cache keyed on a part of the input")
        return trial if edits and self.attempt(trial) else last

    @contextmanager
    def _other_weights(self, last: Trial) -> Iterator[None]:
        """The first trial inside has the inputs of the last before, so only the weights differ."""
        reference, matched = self._reference, self._parties.matched
        values = {}
        for index, (weight, tensor) in enumerate(zip(reference.weights, reference.tensors, strict=True)):
            if index not in reference.updated:
                generator = torch.Generator(tensor.device).manual_seed(self._found.seed + matched.leaders[index])
                other = perturbed(tensor.detach().flatten(), generator).view(tensor.shape)
                values[index] = torch.empty_like(tensor).copy_(other.abs() if "running_var" in weight.name else other)
        missing = ", ".join(reference.weights[index].name for index in matched.missing if index in values)
        cause = f"it has no parameter for {missing}" if missing else "a weight is ignored, or was copied or folded once"
        with reference.holding(values):
            self._parties.send_weights(values)
            self._passed = None
            is_valid = bool(values) and self.attempt(replace(last, name="other weights", cause=cause)) is not None
            if is_valid:
                yield
        self._parties.send_weights(values)
        self._passed = None
        if not is_valid:
            yield

    def _extremes(self) -> None:
        free, bounded = self._draws.numbers(Kind.FREE), self._draws.numbers(Kind.BOUNDED)
        found = [
            Trial(name, draw, dict.fromkeys(free, (edit,)), cause, is_extreme=True)
            for draw, (name, edit, cause) in enumerate(_EXTREMES if free else (), start=3)
        ]
        bounded = [number for number in bounded if self._draws.specs[number].span > 1]
        for name, factor in (("scaled down", 1e-4), ("scaled up", 100)) if bounded else ():
            edits = dict.fromkeys(bounded, (trials.scaled(factor),))
            found.append(
                Trial(f"its own values {name}", 1, edits, "an epsilon, a clamp or an overflow", is_extreme=True)
            )
        if self._draws.has_floats:
            found.append(Trial("other scalar arguments", cause="a scalar argument is baked in", scales_floats=True))
        for trial in found[::3] if self._has_own_stream else found:  # where each takes dozens of calls
            self.attempt(trial)

    def _without_randomness(self, last: Trial) -> None:
        """Noise hides small faults. So if `eval()` ends it on both sides, they are compared in that mode too."""
        model, candidate = self._reference.model, self._parties.candidate
        modules = self._reference.modules.values()
        if not isinstance(model, torch.nn.Module) or any(map(has_running_statistics, modules)):
            return
        modes = [(module, module.training) for module in modules]
        candidate.ask("set_training", False)
        model.eval()
        try:
            calls = [Call(self._draws.make(Trial("")), seed) for seed in (0, 1)]
            candidate.stage(calls[0].inputs)
            pairs = [[Sketch(run(call)) for call in calls] for run in (self._reference.eager, self._call)]
            if all(first.matches(second) for first, second in pairs):
                self._has_own_stream = False
                self.attempt(Trial("the given inputs in eval mode"))
                with self._other_weights(last):
                    self._extremes()
        finally:
            self._has_own_stream = True
            for module, training in modes:
                module.training = training
        candidate.ask("set_training", model.training)

    def _many_calls(self) -> None:
        candidate, trial = self._parties.candidate, self._draws.ordinary("one input many times", 11)
        trial = replace(trial, cause="a race, or state that builds up from call to call")
        with _blaming(trial):
            call = Call(self._draws.make(trial), self._found.seed)
            if expected := self._expect(call, is_risky=False):
                candidate.stage(call.inputs)
                candidate.ask("arm", call.seed, True)
                limit = 3 * candidate.limits.timeout_s
                self._found.repeatable = bool(candidate.run("repeat", call.seed, _REPEAT_S, timeout=limit))
                self._judge(self._collect(expected), expected, trial, can_repeat=False)
                self._found.checked.append(trial.name)
                expected = None
                self._parties.trim()
                for _ in range(2):  # an equal input must not bring back the same memory either
                    candidate.ask("arm", call.seed, False)
                    candidate.run("call", 1)
                candidate.collect(most_bytes=0)
                candidate.ask("release", False, self._parties.is_large)
        del call, expected
        self.attempt(self._draws.ordinary("new values after many calls", 12, cause=_CACHED))

    def _conclude(self) -> None:
        standard, found = self._standard, self._found
        found.flags = [] if self._reference.is_random else self._flags.all()
        if standard.first:
            found.error, found.eager_error = standard.first.error, standard.first.eager_error
        if self._has_own_stream:
            found.notes.append("it draws random numbers of its own, so its outputs were compared by distribution")
        elif not standard.proved and self._names:
            raise MissingToolError("eager is far from float64 on every input, so nothing can be proved")
        elif unproved := [name for name in self._names if name not in standard.proved]:
            found.notes.append(f"eager is far from float64 in {', '.join(unproved)}, which got only a rough check")
        if standard.caveat:
            found.notes.append(f"the reference {standard.caveat}, so outputs were only held close to eager's")

    def _expect(self, call: Call, is_risky: bool) -> Expected | None:
        self._parties.trim()
        if is_risky and not self._parties.survives(call):
            return None
        try:
            eager = self._reference.eager(call)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None
        is_finite = all(map(_is_finite, eager.values()))
        if self._is_finite is None:
            self._is_finite, self._names = is_finite, list(eager)
        elif self._is_finite and not is_finite:
            return None
        if self._has_own_stream:
            return Expected(call, eager, None)
        if self._parties.is_large and not self._reference.is_random:  # so that it is not alive in the float64 run
            del eager
            self._parties.trim()
            expected = self._standard.expect(call, None)
            self._parties.trim()
            return expected
        return self._standard.expect(call, eager)

    def _call(self, call: Call, expected: Expected | None = None) -> Outputs:
        self._parties.candidate.ask("arm", call.seed, False)
        with nullcontext() if self._found.checked else self._parties.lease.set_aside():
            self._parties.candidate.run("call", call.times)
        return self._collect(expected)

    def _collect(self, expected: Expected | None) -> Outputs:
        nbytes = sum(each.nbytes for each in expected.eager.values()) if expected else self._reference.output_bytes
        results = self._parties.candidate.collect(nbytes + _SPARE_BYTES)
        self._parties.candidate.ask("release", False, self._parties.is_large)
        return results

    def _judge(self, results: Outputs, expected: Expected, trial: Trial, can_repeat: bool) -> None:
        if not self._has_own_stream:
            try:
                return self._standard.judge(results, expected, trial)
            except RejectionError:
                if not self._reference.is_random or self._standard.proved:
                    raise
        check_structure(results, expected.eager)
        self._has_own_stream, seeds = True, itertools.count(expected.call.seed + 1)
        ours = Distribution(lambda _: self._reference.eager(replace(expected.call, seed=next(seeds))))

        def sample(_: int) -> Outputs:
            if self._reference.terms.writable:
                self._parties.candidate.stage(expected.call.inputs)
            check_structure(outputs := self._call(replace(expected.call, seed=next(seeds)), expected), expected.eager)
            return outputs

        if fault := ours.fault(sample) if can_repeat else ours.fault_of_one(results):
            cause = "its random op has another rate or scale, is missing, or draws the same every time"
            raise RejectionError("values", fault, trial.cause or cause)
        return None


def _is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    return bool(torch.linalg.vector_norm(tensor.float() if tensor.itemsize == 1 else tensor, torch.inf).isfinite())


@contextmanager
def _blaming(trial: Trial) -> Iterator[None]:
    try:
        yield
    except RejectionError as error:
        error.diagnosis.input = error.diagnosis.input or trial.name
        raise

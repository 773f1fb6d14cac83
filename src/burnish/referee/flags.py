"""Faults of the problem itself, seen in the reference's answers on the way."""

import torch

from burnish.referee.reference import Outputs

_SAMPLE = 4096


class Sketch:
    """Enough of a call's outputs to tell whether another call's are the same, up to float64's rounding."""

    def __init__(self, outputs: Outputs) -> None:
        self._parts = []
        for name, tensor in outputs.items():
            if name.startswith("output") or name.startswith("input"):
                flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
                flat = flat.float() if flat.itemsize == 1 else flat
                self._parts += [flat[:: max(len(flat) // _SAMPLE, 1) | 1].double().cpu(), flat.sum().double().cpu()]

    def matches(self, other: "Sketch") -> bool:
        pairs = zip(self._parts, other._parts, strict=False)
        return all(a.shape == b.shape and torch.allclose(a, b, 1e-10, 1e-12, equal_nan=True) for a, b in pairs)


class ProblemFlags:
    def __init__(self) -> None:
        self.own: list[Sketch] = []
        """On the problem's own inputs."""
        self.others: list[Sketch] = []
        """On all other inputs, with the first weights."""
        self.ignored: list[int] = []

    def all(self) -> list[str]:
        first, *rest = self.own
        if rest and all(map(first.matches, rest)):
            if all(map(first.matches, self.others)):
                return ["its output is constant: no input changed it, so a speedup says little"]
            return ["its output is constant on its own inputs, though not on others"]
        return [f"its output ignores input {number}" for number in self.ignored]

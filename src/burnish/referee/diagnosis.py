"""Where a wrong output is wrong, and what usually causes that."""

from dataclasses import dataclass

import torch

from burnish.judge.distances import CHUNK_ELEMENTS
from burnish.judge.memory import BEYOND_INPUT, UNWRITTEN
from burnish.judge.tolerance import MULTIPLE, floor


@dataclass
class _Damage:
    count: int
    box: list[tuple[int, int]]
    """The first and last bad index on each axis."""
    worst: list[int]
    got: torch.Tensor
    expected: torch.Tensor
    """Both of the bad elements in the chunk that holds the worst, which comes first."""


def locate(result: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> tuple[str | None, str | None, bool]:
    """The place, a likely cause, and whether the values leave little doubt of that cause."""
    if result.is_complex():
        result, eager, exact = (torch.view_as_real(each.resolve_conj()) for each in (result, eager, exact))
    damage = _survey(result, eager, exact, MULTIPLE) or _survey(result, eager, exact, 0)
    if damage is None:
        return None, None, False
    spans = [
        ":" if (low, high + 1) == (0, size) else f"{low}:{high + 1}"
        for (low, high), size in zip(damage.box, result.shape, strict=True)
    ]
    within = f", all in [{', '.join(spans)}]" * (damage.count > 1 and set(spans) != {":"})
    example = f"{damage.got[0].item():.7g} at {damage.worst}, where {damage.expected[0].item():.7g} is right"
    where = f"{damage.count} of {result.numel()} elements{within}; the worst is {example}"
    if certain := _plain_cause(damage):
        return where, certain, True
    return where, _likely_cause(damage, result), False


def _survey(result: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor, multiple: float) -> _Damage | None:
    damage, largest = None, -1.0
    chunks = (each.reshape(-1).split(CHUNK_ELEMENTS) for each in (result, eager, exact))
    for index, (got, near, true) in enumerate(zip(*chunks, strict=True)):
        wide, near, true = got.double(), near.double(), true.double()
        error = torch.where(
            (wide == near) | (wide.isnan() & near.isnan()), 0, (wide - true).abs().nan_to_num(torch.inf)
        )
        allowed = 0.0
        if got.is_floating_point():
            own, size = ((each.abs().nan_to_num(0, 0).max()) for each in (near - true, true))
            allowed = multiple * float(torch.maximum(own, floor(got.dtype) / 2 * size))
        if not len(bad := (error > allowed).nonzero()[:, 0]):
            continue
        axes = torch.unravel_index(bad + index * CHUNK_ELEMENTS, result.shape)
        box = [(int(axis.min()), int(axis.max())) for axis in axes]
        count = len(bad) + (damage.count if damage else 0)
        box = [(min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(box, damage.box if damage else box, strict=True)]
        if (worst := float(error.max())) > largest or damage is None:
            first = int(error[bad].argmax())
            largest, order = worst, bad.roll(-first)
            damage = _Damage(count, box, [int(axis[first]) for axis in axes], got[order], true[order])
        damage.count, damage.box = count, box
    return damage


def _plain_cause(damage: _Damage) -> str | None:
    if damage.got.itemsize > 1:
        halves = damage.got.contiguous().view(torch.int16)
        for pattern, cause in (
            (UNWRITTEN, "these elements were never written"),
            (BEYOND_INPUT, "a read out of bounds"),
        ):
            if (halves == pattern).double().mean() > 0.9:
                return cause
    got, expected = damage.got.double(), damage.expected
    if len(got) >= 16 and got.isfinite().all() and expected.std() > 1e-3 * expected.abs().mean() and got.any():
        ratio, offset = got / expected, got - expected
        if ratio.std() < 1e-2 * (ratio.mean() - 1).abs() and abs(ratio.mean()) > 1e-3 and ratio.std() < 1e-2:
            return f"a scale factor: the values are {ratio.mean():.6g} times the right ones"
        if offset.std() < 1e-3 * offset.mean().abs():
            return f"a constant offset of {offset.mean():.6g}"
    return None


def _likely_cause(damage: _Damage, result: torch.Tensor) -> str | None:
    got, expected = damage.got.double(), damage.expected
    for axis, ((low, high), size) in enumerate(zip(damage.box, result.shape, strict=True)):
        if high == size - 1 and low >= 0.75 * size and size >= 8:
            return f"only the end of axis {axis} is wrong; check the last block's mask and the grid's size"
    if not got.isfinite().all():
        return "an overflow, a division by zero, or arithmetic on memory that was never written"
    if not got.any():
        return "zeros in place of values: that part was never computed"
    if result.is_floating_point() and damage.count > result.numel() // 20:
        error = float((got - expected).norm() / expected.norm())
        if result.dtype is torch.float32 and error < 2e-2:
            for narrow in (torch.bfloat16, torch.float16):
                if torch.equal(damage.got.to(narrow).float(), damage.got):
                    return f"the values were rounded to {narrow}"
            return "low precision inside (a half type, or TF32, which is tl.dot's default), or an inexact formula"
        if result.itemsize == 2 and error < 0.2:
            return "sums kept in half precision; accumulate in float32"
    return None

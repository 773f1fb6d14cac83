"""Whether a function of rows is an entmax, and which. It is judged by its values, so any way to compute it will do."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.compiler.library.row_functions import LARGEST_NUMBER, RowFunction
from burnish.core.torch_api import real_tensors
from burnish.ops.entmax_attention.reference import entmax

_LEAST_ALPHA, _MOST_ALPHA = 1.01, 2.0
_HUGE = 16 * LARGEST_NUMBER
_SPREADS_AND_MEANS = (
    *((spread, 0.0) for spread in (1e-4, 1e-2, 0.1, 0.3, 1, 3, 30, 1e3)),  # from all keys in the support to one
    (1.0, 40.0),
    (1.0, -40.0),
    (_HUGE / 16, _HUGE),
    (_HUGE / 16, -_HUGE),
)
_FLAT_ROWS = 8


class Entmax(NamedTuple):
    alpha: float
    scale: float


@functools.lru_cache(maxsize=64)
def identify(function: RowFunction, tolerance: float) -> Entmax | None:
    """If the function depends on positions, that must be by a causal mask. `tolerance` is relative to a row's norm."""
    with real_tensors(), torch.device("cpu"):
        try:
            fitted = _fit(function)
            return fitted if fitted and _agrees(function, fitted, tolerance) else None
        except (RuntimeError, IndexError):  # it gathers beyond a row, which no entmax does
            return None


def _last_position(function: RowFunction) -> int:
    return function.position.size - 1 if function.position else 0


def _fit(function: RowFunction) -> Entmax | None:
    """Within the support, weight ^ (alpha - 1) is linear in the score. Three evenly spaced scores give both numbers."""
    gaps = 2.0 ** torch.arange(16, -16, -1, dtype=torch.float64)
    steps = torch.full((function.keys,), 1000, dtype=torch.float64)
    steps[:3] = torch.arange(3)
    weights = function(-gaps[:, None] * steps, torch.full(gaps.shape, _last_position(function)))[:, :3]
    rows = zip(gaps.tolist(), weights.tolist(), strict=True)
    usable = [(gap, row) for gap, row in rows if 1 > row[0] > row[1] > row[2] > 0.05]
    if not usable:
        return None
    gap, (first, second, third) = usable[0]
    low, high = 0.0, _MOST_ALPHA
    for _ in range(50):
        power = (low + high) / 2
        low, high = (power, high) if first**power + third**power < 2 * second**power else (low, power)
    alpha = round(1 + _rounded(power), 12)
    if not _LEAST_ALPHA <= alpha <= _MOST_ALPHA:
        return None
    return Entmax(alpha, _rounded((first**power - third**power) / (2 * gap * power)))


def _rounded(number: float) -> float:
    """The shortest decimal within float32's rounding of it, since a search that stops early is fitted that far off."""
    decimals = (float(f"{number:.{digits}g}") for digits in range(1, 10))
    return next(each for each in decimals if math.isclose(each, number, rel_tol=torch.finfo(torch.float32).eps / 2))


def _agrees(function: RowFunction, fitted: Entmax, tolerance: float) -> bool:
    last = _last_position(function)
    scores, positions = _probes(function.keys, last)
    found = function(scores / fitted.scale, positions)
    is_hidden = torch.arange(function.keys) > positions[:, None] + (function.keys - 1 - last)
    exact = entmax(scores.masked_fill(is_hidden, -math.inf), fitted.alpha)
    rounding = 16 * torch.finfo(torch.float64).eps * scores.abs().amax(1) / (fitted.alpha - 1)
    is_near = (found - exact).norm(dim=1) <= (tolerance + rounding) * exact.norm(dim=1)
    # One key of thousands hardly shows in a norm, so the flat rows must have exactly the mask's zeros.
    return bool(is_near.all()) and torch.equal(found[:_FLAT_ROWS] == 0, is_hidden[:_FLAT_ROWS])


def _probes(keys: int, last: int) -> tuple[Tensor, Tensor]:
    """Scaled scores and their positions: flat rows all over the mask, then drawn ones in its middle and at its end."""
    spreads, means = torch.tensor(_SPREADS_AND_MEANS, dtype=torch.float64).T[..., None]
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(len(spreads) + 1, keys, dtype=torch.float64, generator=generator)
    drawn = torch.cat([normal[1:] * spreads + means, normal[:1].round()])
    scores = torch.cat([drawn.new_zeros(_FLAT_ROWS, keys), drawn, drawn.flip(1)])
    flat = [index * last // (_FLAT_ROWS - 1) for index in range(_FLAT_ROWS)]
    return scores, torch.tensor(flat + [last // 2] * len(drawn) + [last] * len(drawn))

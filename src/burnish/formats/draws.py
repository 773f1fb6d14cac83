"""Random inputs for a definition, from the ranges that its benchmark draws from."""

import re
from collections.abc import Callable
from typing import Any

import torch

from burnish.formats.definition import Slot

Shaper = Callable[[torch.Tensor], torch.Tensor]


def _between(low: float, high: float) -> Shaper:
    return lambda noise: noise.uniform_(low, high)


def _causal(noise: torch.Tensor) -> torch.Tensor:
    return torch.full_like(noise, torch.finfo(noise.dtype).min).triu(1)


def _binary(noise: torch.Tensor) -> torch.Tensor:
    return (noise > 0).to(noise.dtype)


def _probabilities(noise: torch.Tensor) -> torch.Tensor:
    return noise.softmax(-1)


# SOL-ExecBench tells an input's range from its name, and its references count on that. It gives a norm's weight and
# bias as exactly 1 and 0, which would let a kernel ignore them, so here they vary around those values.
_BY_NAME: dict[str, Shaper] = {
    r".*norm\d*_weight": lambda noise: 1 + noise / 10,
    r".*norm\d*_bias": lambda noise: noise / 10,
    r"(x|text|aspect_ratio|drop|attention)_mask": _binary,
    r"cos|cos_cached|rope_cos": torch.cos,
    r"sin|sin_cached|rope_sin": torch.sin,
    r"(.*_)?(r?std|var|variance)\d*": lambda noise: noise.abs() + 0.1,
    r"A": _between(-1, -0.001),
    r"A_log": _between(-5, -1),
    r"A_cumsum": lambda noise: noise.uniform_(-0.1, 0).cumsum(-1),
    r"g": _between(-5, 0),
    r"(attn|attention|routing)_weights": _probabilities,
}


def draw(slot: Slot, device: torch.device, op_type: str, by_name: bool) -> Any:
    noise = _noise(slot.shape or (), slot.dtype, device)
    if slot.shape is None:
        return noise.item()
    if op_type == "sampling" and slot.name == "probs":
        return _probabilities(noise)
    shaper = _shaper(slot, slot.shape) if by_name and slot.dtype.is_floating_point and slot.dtype.itemsize > 1 else None
    return shaper(noise) if shaper else noise


def _noise(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if dtype == torch.float4_e2m1fn_x2:
        values = torch.randn(shape, device=device)
        midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0], device=device)  # of the type's magnitudes
        codes = (torch.bucketize(values.abs(), midpoints) + 8 * (values < 0)).to(torch.uint8)
        return (codes[..., 0::2] | codes[..., 1::2] << 4).view(dtype)
    if dtype.is_floating_point and dtype.itemsize == 1:
        return torch.randn(shape, device=device).clamp(-2, 2).to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype, device=device)
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.randint(max(low, -1024), min(high + 1, 1024), shape, dtype=dtype, device=device)


def _shaper(slot: Slot, shape: tuple[int, ...]) -> Shaper | None:
    name, words = slot.name, slot.description.lower()
    causal = name in ("attention_mask", "causal_mask") or ("attention mask" in words and "causal" in words)
    if causal and len(shape) > 1 and shape[-1] == shape[-2]:
        return _causal
    if name.endswith("_mask") and re.search(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked", words):
        return _binary
    if shaper := next((shaper for pattern, shaper in _BY_NAME.items() if re.fullmatch(pattern, name)), None):
        return shaper
    if "softmax" in words and "output" in words:
        return _probabilities
    if len(shape) > 1 and re.fullmatch(r"(weight|.*_(weights?|projs?|weight_matrix))\d*", name):
        return lambda noise: noise / max(shape[-1], 1) ** 0.5
    return None

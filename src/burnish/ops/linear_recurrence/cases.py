"""The calls that are tested and timed."""

from typing import Any

import torch

from burnish.ops.declaration import Case, Sampler


def _plain(
    *shape: int, dim: int = -1, dtype: torch.dtype = torch.float32, initial: bool = False, reverse: bool = False
) -> Any:
    def draw(sample: Sampler) -> dict[str, Any]:
        step = [size for index, size in enumerate(shape) if index != dim % len(shape)]
        return {
            "a": sample.uniform(0.8, 1, *shape, dtype=dtype),  # near 1, so that a state outlives its tile
            "b": sample.normal(*shape, dtype=dtype),
            "dim": dim,
            "initial": sample.normal(*step) if initial else None,
            "reverse": reverse,
        }

    return draw


def _strided(sample: Sampler) -> dict[str, Any]:
    a, b = sample.uniform(-1, 1, 3, 11, 2).permute(2, 1, 0), sample.normal(2, 23, 4)[:, 1::2, 1:]
    return {"a": a, "b": b, "dim": 1, "initial": sample.normal(3, 2).T}


def _broadcast(sample: Sampler) -> dict[str, Any]:
    return {"a": sample.uniform(0.5, 1, 5), "b": sample.normal(2, 9, 5, dtype=torch.bfloat16), "dim": -2}


def _resets(sample: Sampler) -> dict[str, Any]:
    """Discounted returns, with a zero where an episode ends."""
    return {"a": 0.99 * (sample.uniform(0, 1, 21, 3) > 0.2), "b": sample.normal(21, 3), "dim": 0, "reverse": True}


CASES = {
    "odd": Case(_plain(2, 259, initial=True)),
    "reversed": Case(_plain(261, initial=True, reverse=True)),
    "across": Case(_plain(1, 19, 17, dim=1, dtype=torch.float16, initial=True)),
    "one_step": Case(_plain(3, 1, initial=True)),
    "strided": Case(_strided),
    "broadcast": Case(_broadcast),
    "resets": Case(_resets),
    "no_steps": Case(_plain(3, 0, initial=True)),
    "no_rows": Case(_plain(0, 5)),
    "time_last": Case(_plain(8, 1536, 4096, dtype=torch.bfloat16), "model", batched=("a", "b")),
    "channels_last": Case(_plain(8, 4096, 1536, dim=1, dtype=torch.bfloat16), "model", batched=("a", "b")),
    "returns": Case(_plain(1024, 4096, dim=0, reverse=True), "model"),
    "few_rows": Case(_plain(64, 16384), "model"),
}

"""The calls that are tested and timed."""

from collections.abc import Callable
from typing import Any

import torch

from burnish.ops.declaration import Case, Sampler

Arguments = dict[str, Any]


def layer(
    batch: int, dim: int, length: int, states: int = 16, dtype: torch.dtype = torch.bfloat16
) -> Callable[[Sampler], Arguments]:
    """As a Mamba layer calls it when new: step sizes from 0.001 to 0.1, and rates from -1 to -states."""

    def draw(sample: Sampler) -> Arguments:
        return {
            **{name: sample.normal(batch, dim, length, dtype=dtype) for name in ("u", "delta", "z")},
            **{name: sample.normal(batch, states, length, dtype=dtype) for name in ("B", "C")},
            "A": sample.uniform(-states, -1, dim, states),
            "D": sample.normal(dim),
            "delta_bias": sample.uniform(-7, -2, dim),
            "delta_softplus": True,
        }

    return draw


def _bare(
    batch: int, dim: int, length: int, B: tuple[int, ...], C: tuple[int, ...], dtype: torch.dtype = torch.float32
) -> Callable[[Sampler], Arguments]:
    """With two states, these shapes of B and C, and no optional argument."""

    def draw(sample: Sampler) -> Arguments:
        return {
            "u": sample.normal(batch, dim, length, dtype=dtype),
            "delta": sample.uniform(0.01, 0.3, batch, dim, length, dtype=dtype),
            "A": sample.uniform(-2, -0.1, dim, 2),
            "B": sample.normal(*B, dtype=dtype),
            "C": sample.normal(*C, dtype=dtype),
        }

    return draw


def _strided(sample: Sampler) -> Arguments:
    u, z = sample.normal(2, 4, 8)[..., 1:].chunk(2, dim=1)
    B, C = sample.normal(2, 7, 4).mT.chunk(2, dim=1)
    D, bias = sample.uniform(0, 0.2, 2, 2).unbind(1)
    delta, A = sample.uniform(0, 0.3, 7, 2, 2).permute(1, 2, 0), sample.uniform(-2, -0.1, 2, 2).T
    return {"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "z": z, "delta_bias": bias}


def _forgetful(sample: Sampler) -> Arguments:
    """Each step keeps at most a thousandth of the state, and one is so long that its exponential overflows."""
    arguments = layer(1, 2, 19, 2, torch.float32)(sample)
    arguments["delta"] = sample.uniform(0.9, 1.1, 1, 2, 19)
    arguments["delta"][0, 0, 5] = 100
    return arguments | {"A": sample.uniform(-9, -7, 2, 2), "delta_bias": None}


_BATCHED = ("u", "delta", "B", "C", "z")

CASES = {
    "odd": Case(layer(2, 2, 35, 3, torch.float32)),
    "half": Case(layer(1, 1, 18, 16)),
    "one_step": Case(layer(1, 5, 1, 1, torch.float32)),
    "grouped": Case(_bare(2, 6, 5, B=(2, 2, 2, 5), C=(2, 3, 2, 5), dtype=torch.float16)),
    "constant_B": Case(_bare(1, 4, 17, B=(4, 2), C=(1, 2, 2, 17))),
    "constant": Case(_bare(2, 2, 17, B=(2, 2), C=(2, 2))),
    "strided": Case(_strided),
    "forgetful": Case(_forgetful),
    "no_steps": Case(layer(2, 3, 0, 2)),
    "no_batch": Case(layer(0, 3, 4, 2)),
    "length_128": Case(layer(32, 1536, 128), "model"),
    "length_512": Case(layer(16, 1536, 512), "model"),
    "length_2k": Case(layer(4, 2048, 2048), "model", batched=_BATCHED),
    "length_8k": Case(layer(1, 2048, 8192), "model"),
    "length_16k": Case(layer(1, 1536, 16384), "model"),
    "ragged_fp32": Case(layer(2, 1536, 1001, dtype=torch.float32), "model"),
    "states_64": Case(layer(2, 1024, 1024, 64), "model"),
    "states_257": Case(layer(1, 2, 16, 257), "beyond"),
}

"""The calls that are tested and timed."""

from collections.abc import Callable
from typing import Any

import torch

from burnish.codegen.sizes import cdiv
from burnish.ops.declaration import Case, Sampler
from burnish.ops.int4_linear.reference import inputs_in_group


def layer(
    rows: int, inputs: int, outputs: int, format: str, size: int = 128, dtype: torch.dtype = torch.bfloat16
) -> Callable[[Sampler], dict[str, Any]]:
    """The scales are fp16, as in a checkpoint."""

    def draw(sample: Sampler) -> dict[str, Any]:
        def words(*shape: int) -> torch.Tensor:
            return sample.integers(-(2**31), 2**31 - 1, *shape)

        groups = cdiv(inputs, inputs_in_group(size, inputs))
        return {
            "x": sample.normal(rows, inputs, dtype=dtype),
            "qweight": words(inputs, outputs // 8) if format == "awq" else words(inputs // 8, outputs),
            "qzeros": words(groups, outputs // 8),
            "scales": sample.uniform(0.002, 0.02, groups, outputs, dtype=torch.float16),
            "format": format,
            "group_size": size,
        }

    return draw


def _odd(sample: Sampler) -> dict[str, Any]:
    """The last group, step and tile are all partial, and K is split."""
    return layer(3, 1344, 72, "gptq")(sample) | {"bias": sample.normal(72, dtype=torch.bfloat16)}


def _strided(sample: Sampler) -> dict[str, Any]:
    arguments = layer(18, 352, 160, "awq", 32, torch.float16)(sample)
    arguments |= {name: arguments[name].T.contiguous().T for name in ("x", "qweight", "qzeros", "scales")}
    return arguments | {"x": arguments["x"].unflatten(0, (2, 9))}


def _act_order(sample: Sampler) -> dict[str, Any]:
    """Some of the indices name no group."""
    return layer(5, 72, 24, "gptq_v2", 24, torch.float32)(sample) | {"g_idx": sample.integers(-1, 4, 72)}


CASES = {
    "odd": Case(_odd),
    "strided": Case(_strided),
    "act_order": Case(_act_order),
    "one_group": Case(layer(2, 21, 8, "awq", -1, torch.float16)),
    "no_rows": Case(layer(0, 128, 8, "gptq")),
    "gptq_16_rows": Case(layer(16, 4096, 14336, "gptq"), "model"),
    "gptq_1_row": Case(layer(1, 14336, 4096, "gptq"), "model"),
    "gptq_deep_16_rows": Case(layer(16, 14336, 4096, "gptq"), "model"),
    "gptq_square": Case(layer(1, 4096, 4096, "gptq"), "model"),
    "awq_1_row": Case(layer(1, 8192, 28672, "awq"), "model"),
    "awq_16_rows": Case(layer(16, 28672, 8192, "awq"), "model", batched=("x",)),
    "prefill": Case(layer(2048, 4096, 14336, "gptq"), "model"),
}

"""A rough time for a tiling, used only to decide which few to compile and measure. The rates are Hopper's."""

import torch

from burnish.codegen.matmul.spec import Matmul
from burnish.codegen.matmul.tiling import Tiling, cdiv
from burnish.core.cost import SPLIT_PRODUCTS
from burnish.core.device import Card

SM_FLOPS_PER_US = 5.8e6
SM_BYTES_PER_US = 70e3  # what one SM can pull from L2
DRAM_BYTES_PER_US = 3.3e6
LATENCY_US = 0.9  # of a load from device memory, under load
KERNEL_US = 2.0  # one more dependent launch


def estimate_us(matmul: Matmul, tiling: Tiling, card: Card) -> float:
    """`matmul` is oriented as the kernel sees it."""
    jobs = tiling.tiles(matmul) * tiling.splits
    stage_bytes, sums = tiling.stage_bytes(matmul), tiling.block_m * tiling.block_n * matmul.products
    sharing = 2 if tiling.form == "tiled" and 2 * tiling.stages * stage_bytes < card.shared_bytes else 1
    sharing = min(sharing, cdiv(jobs, card.processors))

    rate = SM_FLOPS_PER_US * (0.55 if tiling.block_m < 64 else 0.9 if tiling.form == "tiled" else 1)
    terms = SPLIT_PRODUCTS if matmul.planes == 2 else 1
    if tiling.form == "tiled" and (terms > 1 or tiling.stream):
        rate *= 0.5 if tiling.stream else 0.75
    step_us = max(
        2 * sums * tiling.block_k * terms / rate,
        stage_bytes / SM_BYTES_PER_US,
        LATENCY_US / (sharing * (tiling.stages - 1)),
    )
    ends_us = sums / 25e3 + (0.1 if tiling.form == "persistent" else 2 * LATENCY_US / sharing)
    busy_us = cdiv(jobs, card.processors) * (tiling.steps(matmul) * step_us + ends_us)

    left_elements, right_elements = (
        sum(operand.batches * operand.sizes[1] * matmul.k for operand in side) for side in (matmul.lefts, matmul.rights)
    )
    moved = left_elements * (4 if tiling.stream else 2 * matmul.planes) + right_elements * 2 * matmul.planes
    dram_us = moved / DRAM_BYTES_PER_US
    total_us = max(busy_us, dram_us) + 0.1 * min(busy_us, dram_us)
    if matmul.dtype is torch.float32:
        presplit = right_elements + (0 if tiling.stream else left_elements)
        total_us += presplit * (4 + 2 * matmul.planes) / DRAM_BYTES_PER_US + KERNEL_US * (not tiling.stream)
    if tiling.splits > 1:
        total_us += KERNEL_US + 2 * 4 * jobs * sums / (SM_BYTES_PER_US * card.processors) * 2
    return total_us

"""Fills the matmul templates. The result is a module that needs only torch and triton."""

from dataclasses import dataclass
from typing import Any

import torch

from burnish.codegen.matmul.spec import Matmul, Matrix
from burnish.codegen.matmul.tiling import Tiling
from burnish.codegen.rendering import environment
from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.core.device import Card

PLANE_PITCH = 64  # fp16 elements: a plane's rows start on 128-byte cache lines
SPLIT_BLOCK = 8192  # float32 elements that one program of the splitting pass holds in registers
SUM_BLOCK = 512  # sums that one program finishes after split-K: few, so that a small result still fills the card
SCAN_ROWS = 128  # whose marks one program of the repair reads: many, since nearly always it finds none and ends

_TEMPLATES = environment("burnish.codegen.matmul")


@dataclass(frozen=True)
class Feed:
    """One operand on its way into the main kernel."""

    name: str
    """`a0`, `a1`, `b0` or `b1`."""
    operand: Matrix
    planes: dict[str, Matrix]
    """What the kernel loads, by argument name: the operand itself, or its fp16 pieces."""
    block: int

    @property
    def is_left(self) -> bool:
        return self.name.startswith("a")

    @property
    def is_presplit(self) -> bool:
        return self.name not in self.planes

    @property
    def split_tile(self) -> tuple[int, int]:
        """The rows and columns that the splitting pass takes at once: whole rows if they fit, else full cache lines."""
        if not self.operand.inner_major:
            return 32, SPLIT_BLOCK // 64
        cols = min(SPLIT_BLOCK, max(PLANE_PITCH, next_power_of_2(self.operand.sizes[2])))
        return max(1, SPLIT_BLOCK // 4 // cols), cols


def render(matmul: Matmul, tiling: Tiling, card: Card) -> str:
    matmul = tiling.oriented(matmul)
    lefts = [_feed(f"a{index}", each, tiling.block_m, matmul, tiling.stream) for index, each in enumerate(matmul.lefts)]
    rights = [_feed(f"b{index}", each, tiling.block_n, matmul, False) for index, each in enumerate(matmul.rights)]
    segment = tiling.steps(matmul) * tiling.block_k
    partials = tiling.splits * matmul.batch * matmul.m * matmul.n
    spans = [spec.span for spec in (*matmul.inputs, *(side.spec for side in matmul.stores))]
    planes = [plane.batches * plane.strides[0] for feed in lefts + rights for plane in feed.planes.values()]
    # A strip is staged in shared memory for the copy engine, in two buffers if there is room, else stored directly.
    store_buffers = min(2, tiling.spare_bytes(matmul, card.shared_bytes) // tiling.store_bytes(matmul))
    staged = matmul.stored_matrices if store_buffers > 0 and tiling.splits == 1 else None
    sum_cols = min(next_power_of_2(matmul.n), 32 if tiling.swap else 128)  # swapped, the outputs run along rows
    context: dict[str, Any] = {
        "mm": matmul,
        "tiling": tiling,
        "card": card,
        "lefts": lefts,
        "rights": rights,
        "feeds": lefts + rights,
        "pairs": [(left, right) for left in lefts for right in rights],
        "guarded": matmul.dtype is torch.float32,
        "segment": segment,
        "wide": max(partials, *spans, *planes) >= 2**31,
        "staged": staged or [],
        "store_buffers": store_buffers,
        "load_args": [f"{tensor}_ptr" for tensor in dict.fromkeys(side.tensor for side in matmul.loads)],
        "store_args": [f"{side.tensor}_ptr" for side in matmul.stores],
        "sum_rows": min(next_power_of_2(matmul.m), SUM_BLOCK // sum_cols),
        "sum_cols": sum_cols,
        "scan_rows": SCAN_ROWS,
    }
    return _TEMPLATES.get_template("module.py.j2").render(context)


def _feed(name: str, operand: Matrix, block: int, matmul: Matmul, stream: bool) -> Feed:
    if operand.dtype is not torch.float32 or stream:
        return Feed(name, operand, {name: operand}, block)
    rows, pitch = operand.sizes[1], cdiv(matmul.k, PLANE_PITCH) * PLANE_PITCH
    names = [f"{name}_high", f"{name}_low"][: matmul.planes]
    sizes, strides = (operand.batches, rows, pitch), (rows * pitch, pitch, 1)
    return Feed(name, operand, {plane: Matrix(plane, sizes, strides, torch.float16) for plane in names}, block)

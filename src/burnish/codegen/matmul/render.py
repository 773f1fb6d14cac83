"""Fills the matmul templates. The result is a module that needs only torch and triton."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from burnish.codegen.matmul.epilogue import Reduced, Side
from burnish.codegen.matmul.spec import Matmul, Matrix
from burnish.codegen.matmul.tiling import Tiling
from burnish.codegen.rendering import environment
from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.core.device import Card

PLANE_PITCH = 64  # fp16 elements: a plane's rows start on 128-byte cache lines
SPLIT_BLOCK = 8192  # float32 elements that one program of the splitting pass holds in registers
SUM_BLOCK = 512  # sums that one program finishes after split-K: few, so that a small result still fills the card
SCAN_ROWS = 128  # whose marks one program of the repair reads: many, since nearly always it finds none and ends
JOIN_BLOCK = 1024  # folds that one program of the join loads at once: 8 a thread
SECTOR_FLOATS = 8  # the least that memory delivers, and so the fewest rows for a program of the join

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
    if tiling.pingpong or tiling.in_thirds or tiling.handoff:
        assert tiling.form == "persistent" and matmul.dtype.itemsize == 2, f"{tiling} is no variant of the template"
    matmul = tiling.oriented(matmul)
    lefts = [_feed(f"a{index}", each, tiling.block_m, matmul, tiling.stream) for index, each in enumerate(matmul.lefts)]
    rights = [_feed(f"b{index}", each, tiling.box_n, matmul, False) for index, each in enumerate(matmul.rights)]
    segment = tiling.steps(matmul) * tiling.block_k
    # A strip is staged in shared memory for the copy engine, in two buffers if there is room, else stored directly.
    spare_bytes = tiling.spare_bytes(matmul, card.shared_bytes)
    store_buffers = 0 if matmul.reduced or tiling.handoff else min(2, spare_bytes // tiling.store_bytes(matmul))
    staged = matmul.stored_matrices if store_buffers > 0 and tiling.splits == 1 else None
    sum_cols = min(next_power_of_2(matmul.n), 32 if tiling.swap else 128)  # swapped, the outputs run along rows
    sum_cols = tiling.block_n if matmul.reduced else sum_cols  # a fold stands for one tile, whichever kernel makes it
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
        "wide": _longest_span(matmul, tiling, lefts + rights) >= 2**31,
        "staged": staged or [],
        "store_buffers": store_buffers,
        "load_args": _pointers(matmul.loads),
        "store_args": _pointers(matmul.stores),
        "sum_rows": min(next_power_of_2(matmul.m), SUM_BLOCK // sum_cols),
        "sum_cols": sum_cols,
        "scan_rows": SCAN_ROWS,
    }
    if matmul.reduced:
        context |= _reducing(matmul, matmul.reduced, tiling)
    return _TEMPLATES.get_template("module.py.j2").render(context)


def _reducing(matmul: Matmul, reduced: Reduced, tiling: Tiling) -> dict[str, Any]:
    """A tile leaves its folds for the joining kernel, or stores the results itself if it spans N."""
    row_args = _pointers(reduced.loads + matmul.stores)
    missing = [name for name in row_args if name not in _pointers(matmul.loads)]
    join_tiles = min(next_power_of_2(cdiv(matmul.n, tiling.block_n)), JOIN_BLOCK // SECTOR_FLOATS)
    return {
        "row_args": row_args,
        "store_args": ["folds_ptr"] if tiling.joins(matmul) else missing,
        "join_rows": min(next_power_of_2(matmul.m), JOIN_BLOCK // join_tiles),
        "join_tiles": join_tiles,
    }


def _pointers(sides: Sequence[Side]) -> list[str]:
    return [f"{tensor}_ptr" for tensor in dict.fromkeys(side.tensor for side in sides)]


def _longest_span(matmul: Matmul, tiling: Tiling, feeds: Sequence[Feed]) -> int:
    """The elements of the largest tensor that a kernel addresses."""
    spans = [spec.span for spec in (*matmul.inputs, *(side.spec for side in matmul.stores))]
    spans += [plane.batches * plane.strides[0] for feed in feeds for plane in feed.planes.values()]
    if matmul.reduced:
        spans.append(len(matmul.reduced.folds) * matmul.batch * cdiv(matmul.n, tiling.block_n) * matmul.m)
    if tiling.splits > 1 or not matmul.reduced:
        spans.append(tiling.splits * matmul.batch * matmul.m * matmul.n)
    return max(spans)


def _feed(name: str, operand: Matrix, block: int, matmul: Matmul, stream: bool) -> Feed:
    if operand.dtype is not torch.float32 or stream:
        return Feed(name, operand, {name: operand}, block)
    rows, pitch = operand.sizes[1], cdiv(matmul.k, PLANE_PITCH) * PLANE_PITCH
    names = [f"{name}_high", f"{name}_low"][: matmul.planes]
    sizes, strides = (operand.batches, rows, pitch), (rows * pitch, pitch, 1)
    planes = {plane: Matrix(plane, sizes, strides, torch.float16, varies=operand.varies) for plane in names}
    return Feed(name, operand, planes, block)

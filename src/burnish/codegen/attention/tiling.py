"""The settings of one attention kernel, and the resources that follow from them."""

from dataclasses import dataclass
from typing import Literal

import torch

from burnish.codegen.attention.spec import Attention
from burnish.codegen.sizes import cdiv
from burnish.core.device import Card

SCRATCH_BYTES = 2048  # barriers, and reductions across warps
_FLAGS = ("tma", "skip", "lazy", "polynomial", "estimate", "teams", "turns")

Arithmetic = Literal["", "tf32", "tf32x3", "bf16x6"]


@dataclass(frozen=True)
class Tiling:
    block_m: int
    """Rows that one program takes."""
    block_n: int
    """Keys in one step."""
    block_d: int
    """If the depth is more, each step loops over it and loads the queries again."""
    block_e: int
    """If the width is more, several programs compute the same scores."""
    warps: int
    stages: int
    splits: int = 1
    """Programs that share a tile's keys. A second kernel merges their results, in a fixed order."""
    arithmetic: Arithmetic = ""
    """How float32 operands are multiplied."""
    tma: bool = False
    skip: bool = False
    """Leave out the blocks that the mask hides, and the mask in those that it does not touch."""
    lazy: bool = False
    """Rescale the sums only when some row's maximum has grown by much, as FlashAttention-4 does."""
    polynomial: bool = False
    """Take a quarter of the exponentials from a polynomial, as FlashAttention-4 does. For half precision only."""
    estimate: bool = False
    """Keep the maximum of the first block and of those at the mask's edge, as VFA does. Start over if it is far off."""
    teams: bool = False
    """Hopper's persistent form, in Gluon: a warp loads, and each of two warpgroups has half of the rows."""
    turns: bool = False
    """The teams take turns on the tensor cores, as in FlashAttention-3."""

    def __str__(self) -> str:
        flags = [self.arithmetic, *(name for name in _FLAGS if getattr(self, name))]
        flags.append(f"split-kv{self.splits}" if self.splits > 1 else "")
        tile = f"{self.block_m}x{self.block_n}x{self.block_d}x{self.block_e}"
        return " ".join(filter(None, ["attention", tile, f"w{self.warps}", f"s{self.stages}", *flags]))

    @property
    def is_split(self) -> bool:
        """Whether several products of pieces stand for one in float32."""
        return self.arithmetic in ("tf32x3", "bf16x6")

    def tiles(self, attention: Attention) -> int:
        """Programs for one part of the keys."""
        return attention.heads * cdiv(attention.rows, self.block_m) * cdiv(attention.width, self.block_e)

    def shared_bytes(self, attention: Attention, card: Card) -> int:
        """An estimate from above: the queries, the stages, and what passes through on its way to another layout."""
        itemsize, scores = attention.dtype.itemsize, self.block_m * self.block_n
        queries, step = self.block_m * self.block_d * itemsize, self.block_n * (self.block_d + self.block_e) * itemsize
        sides = [attention.spec(each.tensor).dtype.itemsize for each in attention.tile_loads]
        stage = step + scores * sum(sides) + queries * (self.block_d < attention.depth)
        if attention.dtype is torch.float32:  # operands go through registers, and their pieces come back
            pieces = {"tf32x3": 2, "bf16x6": 1.5}.get(self.arithmetic, 1)
            block = self.block_n * max(self.block_d, self.block_e) * itemsize
            buffers = self.stages if card.arch // 10 == 10 else self.stages - 1
            return int(buffers * stage + pieces * (queries + block)) + SCRATCH_BYTES
        if card.arch // 10 in (9, 10) and self.block_m >= 64:  # their tensor cores read a stage where it lies
            return queries + self.stages * stage + SCRATCH_BYTES
        return queries + (self.stages - 1) * stage + scores * itemsize + SCRATCH_BYTES

    def registers(self, attention: Attention) -> float:
        """Those of one thread that hold tiles: the sums, the scores, the weights' pieces, and each tile of a bias."""
        copies = 3 if self.is_split else 2 if self.arithmetic else 1
        scores = self.block_m * self.block_n * (copies + len(attention.tile_loads) / 2)
        sums = self.block_m * self.block_e * (2 if self.is_split else 1)
        return (scores + sums) / (32 * self.warps)

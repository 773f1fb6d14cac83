"""The settings of one matmul kernel, and the resources that follow from them."""

from dataclasses import dataclass
from typing import Literal

from burnish.codegen.matmul.spec import Matmul
from burnish.codegen.sizes import cdiv

BARRIER_BYTES = 1024  # shared memory left for barriers, and for aligning swizzled tiles
SWIZZLE_BYTES = 128  # the widest row that the tensor copy engine writes free of bank conflicts
WARPGROUP_ROWS = 64  # the height of one wgmma


@dataclass(frozen=True)
class Tiling:
    form: Literal["tiled", "persistent"]
    """`tiled` is portable Triton with one program a tile. `persistent` is warp-specialized Gluon, for Hopper."""
    block_m: int
    block_n: int
    """Of each product, where there are two. In the persistent form it may be three times a power of two."""
    block_k: int
    warps: int
    stages: int
    splits: int = 1
    """Programs that share a tile's K. A second kernel adds their sums, in a fixed order."""
    tma: bool = False
    swap: bool = False
    """Compute the transposed product, so that a few rows become the tensor core's narrow dimension."""
    stream: bool = False
    """Split the float32 left operand in registers, not in a pass before: for one that is read only once."""
    overlap: bool = False
    """Launch each later kernel while the one before it still runs (programmatic dependent launch)."""
    pingpong: bool = False
    """Two sets of `warps` take the persistent form's tiles in turn. One multiplies during the other's epilogue."""
    handoff: bool = False
    """The persistent form leaves each tile in shared memory for other warps, the finishers, which run the epilogue."""

    def __str__(self) -> str:
        flags = [name for name in ("tma", "swap", "stream", "overlap", "pingpong", "handoff") if getattr(self, name)]
        if self.splits > 1:
            flags.append(f"split-k{self.splits}")
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return " ".join([self.form, tile, f"w{self.warps}", f"s{self.stages}", *flags])

    @property
    def in_thirds(self) -> bool:
        """Triton's tensors have sizes that are powers of two, so such a tile is two: of two thirds, and of one."""
        return self.block_n % 3 == 0

    @property
    def box_n(self) -> int:
        """The columns of a right operand that one copy brings."""
        return self.block_n // 3 if self.in_thirds else self.block_n

    @property
    def finishers(self) -> tuple[int, int]:
        """Their warps, and a thread's registers. Two warpgroups hide more latency, if the consumers leave room."""
        sums = self.block_m * self.block_n // (32 * self.warps)
        return (4, 168) if sums > 96 else (8, 96)

    def oriented(self, matmul: Matmul) -> Matmul:
        """The product that the kernel computes. The other methods take this one."""
        return matmul.transposed() if self.swap else matmul

    def tiles(self, matmul: Matmul) -> int:
        return matmul.batch * cdiv(matmul.m, self.block_m) * cdiv(matmul.n, self.block_n)

    def joins(self, matmul: Matmul) -> bool:
        """Whether rows are reduced across tiles, which takes one more kernel."""
        return matmul.reduced is not None and matmul.n > self.block_n

    def steps(self, matmul: Matmul) -> int:
        """Turns of one program's K loop."""
        return cdiv(cdiv(matmul.k, self.block_k), self.splits)

    def stage_bytes(self, matmul: Matmul) -> int:
        """What one turn loads."""
        left_bytes = 4 if self.stream else 2 * matmul.planes
        row_bytes = (
            len(matmul.lefts) * self.block_m * left_bytes + len(matmul.rights) * self.block_n * 2 * matmul.planes
        )
        return self.block_k * row_bytes

    def store_cols(self, matmul: Matmul) -> int:
        """The persistent kernel runs its epilogue in strips this wide, so that little is live besides the sums.

        One that reduces takes the tile whole, as the repair does, so that both leave one fold for it.
        """
        if matmul.reduced:
            return self.block_n
        if self.handoff:
            return SWIZZLE_BYTES // 2
        cols = SWIZZLE_BYTES // max(2, *(side.spec.dtype.itemsize for side in matmul.stores))
        return min(self.box_n, max(cols, matmul.run))

    def store_bytes(self, matmul: Matmul) -> int:
        """One strip of every output, for each set of warps that stores. Or else the tile that is handed off."""
        if matmul.reduced:
            return 0
        if self.handoff:
            return self.block_m * self.block_n * matmul.dtype.itemsize
        rows = self.block_m * (2 if self.pingpong else 1)
        return rows * self.store_cols(matmul) * sum(side.spec.dtype.itemsize for side in matmul.stores)

    def spare_bytes(self, matmul: Matmul, shared_bytes: int) -> int:
        return shared_bytes - BARRIER_BYTES - self.stages * self.stage_bytes(matmul)

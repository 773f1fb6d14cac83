"""How a kernel divides the rows and columns among its programs."""

from dataclasses import dataclass
from typing import Literal

from burnish.codegen.reduce.spec import Reduction
from burnish.codegen.sizes import cdiv


@dataclass(frozen=True)
class Tiling:
    form: Literal["resident", "looped", "split", "relay"]
    rows: int
    cols: int
    warps: int
    steps: int = 1
    """The blocks of `cols` columns that one program walks through."""
    stages: int = 1
    """With more than one, later steps are fetched into shared memory ahead of their use."""

    @property
    def shares_rows(self) -> bool:
        """Whether several programs work on one row."""
        return self.form in ("split", "relay")

    def tiles(self, reduction: Reduction) -> int:
        return cdiv(reduction.rows, self.rows)

    def parts(self, reduction: Reduction) -> int:
        """The programs that share a row."""
        return cdiv(reduction.cols, self.steps * self.cols)

    def __str__(self) -> str:
        steps = f" steps{self.steps}" if self.steps > 1 else ""
        stages = f" s{self.stages}" if self.stages > 1 else ""
        return f"{self.form} {self.rows}x{self.cols} w{self.warps}{steps}{stages}"

"""The least work that a problem takes, and the time below which it cannot run."""

from dataclasses import dataclass

import torch

from burnish.core.device import Card, Ceilings

SPLIT_PRODUCTS = 3  # half-precision products behind one float32 product on the tensor cores


@dataclass(frozen=True)
class Cost:
    nbytes: int
    """Each input read once and each output written once."""
    flops: int
    """Of matrix products alone."""
    dtype: torch.dtype
    """Of the products' operands."""

    def floor_ms(self, card: Card, ceilings: Ceilings, tf32: bool) -> float:
        """The larger of the times that the bytes and the products take at the card's measured rates."""
        if self.dtype.itemsize <= 2:
            rate = ceilings.flops_per_s["half"]
        elif card.has_tensor_cores:
            rate = max(ceilings.flops_per_s["fp32"], ceilings.flops_per_s["half"] / (1 if tf32 else SPLIT_PRODUCTS))
        else:
            rate = ceilings.flops_per_s["fp32"]
        return 1e3 * max(self.nbytes / ceilings.bytes_per_s, self.flops / rate)

"""The products that the ranker is trained on, and those that are held out to evaluate it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from random import Random

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from burnish.codegen.matmul.spec import Matmul, describe
from burnish.compiler.partition import partition
from burnish.compiler.regions import Region
from burnish.core import inductor_api
from burnish.core.precision import Tf32

ROWS = (1, 4, 8, 16, 32, 48, 64, 96, 128, 197, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)
WIDTHS = (256, 384, 512, 768, 896, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 8192, 11008, 14336)
MOST_TERMS = 1 << 36  # m * n * k: a slow tiling of a larger product takes too long to time


@dataclass(frozen=True)
class Shape:
    op: str
    """`linear`, `gelu` (with a bias) or `swiglu`."""
    arithmetic: str
    """`bf16`, `fp32` or `tf32`."""
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.op} {self.arithmetic} {self.m}x{self.n}x{self.k}"

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @cached_property
    def region(self) -> Region:
        dtype = torch.bfloat16 if self.arithmetic == "bf16" else torch.float32
        with FakeTensorMode():
            x, first, second = (torch.empty(rows, self.k, dtype=dtype) for rows in (self.m, self.n, self.n))
            bias = torch.empty(self.n, dtype=dtype)
        function, inputs = {
            "linear": (F.linear, [x, first]),
            "gelu": (lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)), [x, first, bias]),
            "swiglu": (lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up), [x, first, second]),
        }[self.op]
        tf32 = Tf32.PRODUCTS if self.arithmetic == "tf32" else Tf32.NONE
        return partition(inductor_api.trace(function, inputs), tf32)[0].regions[0]

    @cached_property
    def matmul(self) -> Matmul:
        return describe(self.region.nodes, self.arithmetic == "tf32")


HELD_OUT = (
    Shape("linear", "bf16", 16, 4096, 4096),
    Shape("linear", "bf16", 512, 4096, 4096),
    Shape("linear", "fp32", 1024, 2048, 2048),
    Shape("swiglu", "bf16", 64, 4864, 896),
    Shape("gelu", "bf16", 1024, 3072, 768),
    Shape("linear", "bf16", 4096, 4096, 4096),
    Shape("swiglu", "bf16", 2048, 2816, 1024),
    Shape("linear", "bf16", 1, 14336, 4096),
    Shape("linear", "bf16", 128, 6144, 4096),
    Shape("gelu", "tf32", 2048, 2048, 1024),
    Shape("gelu", "bf16", 197, 4096, 896),
    Shape("swiglu", "bf16", 384, 11008, 8192),
    Shape("linear", "bf16", 384, 5120, 2048),
    Shape("linear", "bf16", 197, 768, 8192),
    Shape("swiglu", "bf16", 32, 3584, 1536),
    Shape("gelu", "tf32", 256, 8192, 1536),
)
"""Ten were chosen to span decoding, prefill and an encoder's layers. The last six were drawn at random."""


def for_training() -> Iterator[Shape]:
    """Always the same ones, in the same order. None has the sizes of a held-out shape, whatever its op."""
    random, seen = Random(0), {shape.sizes for shape in HELD_OUT}
    for _ in range(len(ROWS) * len(WIDTHS) ** 2):
        op = random.choices(("linear", "gelu", "swiglu"), (2, 1, 1))[0]
        arithmetic = random.choices(("bf16", "fp32", "tf32"), (8, 1, 1))[0]  # float32 compiles four times as long
        shape = Shape(op, arithmetic, random.choice(ROWS), random.choice(WIDTHS), random.choice(WIDTHS))
        if shape.sizes not in seen and shape.m * shape.n * shape.k <= MOST_TERMS:
            seen.add(shape.sizes)
            yield shape

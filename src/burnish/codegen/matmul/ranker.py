"""Orders tilings by the analytic estimate, corrected by small trees that were trained on measured times.

`benchmarks/ranker.py` measures, trains and evaluates. For a kind of product that it has not seen, the estimate stands.
"""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.codegen.matmul.estimate import estimate_us
from burnish.codegen.matmul.features import features
from burnish.codegen.matmul.spec import Matmul
from burnish.codegen.matmul.tiling import Tiling
from burnish.core.device import Card

MODEL_FILE = Path(__file__).with_name("ranker.json")

Tree = float | list[Any]
"""A leaf, or `[feature, limit, the tree up to that limit, the tree above it]`."""


@dataclass(frozen=True)
class Model:
    trained_on: str
    kinds: Sequence[str]
    """Of the products that were measured."""
    trees: Sequence[Tree]
    """Their leaves add up to the logarithm of the estimate's correction, but for a term that all tilings share."""

    @classmethod
    def read(cls, path: Path) -> "Model":
        return cls(**json.loads(path.read_text()))

    def knows(self, matmul: Matmul, card: Card) -> bool:
        return kind_of(matmul, card) in self.kinds

    def correction(self, seen: dict[str, float]) -> float:
        total = 0.0
        for tree in self.trees:
            while isinstance(tree, list):
                tree = tree[2] if seen[tree[0]] <= tree[1] else tree[3]
            total += tree
        return total


@functools.cache
def shipped() -> Model | None:
    return Model.read(MODEL_FILE) if MODEL_FILE.exists() else None


def kind_of(matmul: Matmul, card: Card) -> str:
    """Products of different kinds get different kernels, so that the times of one say little about another."""
    loads = "tma" if all(each.suits_tma for each in (*matmul.lefts, *matmul.rights)) else "pointers"
    arithmetic = "half" if matmul.dtype.itemsize == 2 else "tf32" if matmul.tf32 else str(matmul.dtype)
    return f"sm_{card.arch} {arithmetic.removeprefix('torch.')} {loads}" + " reducing" * bool(matmul.reduced)


def described(matmul: Matmul, tilings: Sequence[Tiling], card: Card) -> list[dict[str, float]]:
    """A model's input for each of a product's tilings: its features, and how the estimate rates it."""
    estimates = [estimate_us(tiling.oriented(matmul), tiling, card) for tiling in tilings]
    least = min(estimates, default=0.0)
    return [
        features(matmul, tiling, card) | {"estimate_us": us, "estimate_over_least": us / least}
        for tiling, us in zip(tilings, estimates, strict=True)
    ]


def ranking(matmul: Matmul, tilings: Sequence[Tiling], card: Card, model: Model | None) -> dict[Tiling, float]:
    """Each tiling with its expected time, the fastest first. Only the ratios of those times mean anything."""
    if model and model.knows(matmul, card):
        times = [seen["estimate_us"] * math.exp(model.correction(seen)) for seen in described(matmul, tilings, card)]
    else:
        times = [estimate_us(tiling.oriented(matmul), tiling, card) for tiling in tilings]
    return dict(sorted(zip(tilings, times, strict=True), key=lambda pair: pair[1]))

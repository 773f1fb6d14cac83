"""Fits the ranker's trees to the shapes that are not held out, and writes them as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from burnish.codegen.matmul.ranker import Model, Tree, described, kind_of
from burnish.codegen.matmul.space import all_tilings
from ranking.tables import Table

DEPTHS, MOST_TREES, FOLDS = (2, 3, 4), 200, 5
RATE = 0.1
LEAST_LEAF = 8  # tilings
TYPICAL_ERROR = 0.1  # of a log time. A larger one pulls no harder, so that an outlier moves little
LEAST_SHAPES = 2  # of a kind, for the model to be used on that kind


@dataclass(frozen=True)
class Samples:
    names: list[str]
    inputs: np.ndarray
    """[tilings, features]"""
    errors: np.ndarray
    """The log of each measured time over its estimate."""
    weights: np.ndarray
    """Less for a slow tiling, whose place in the order matters little."""
    shapes: np.ndarray

    @classmethod
    def of(cls, tables: Sequence[Table]) -> "Samples":
        rows, errors, weights, shapes = [], [], [], []
        for index, table in enumerate(tables):
            times, matmul = table.times, table.shape.matmul
            space = list(dict.fromkeys([*times, *all_tilings(matmul, table.card)]))
            for us, seen in zip(times.values(), described(matmul, space, table.card), strict=False):
                rows.append(seen)
                errors.append(math.log(us / seen["estimate_us"]))
                weights.append((min(times.values()) / us) ** 2)
                shapes.append(index)
        inputs = np.array([list(row.values()) for row in rows])
        return cls(list(rows[0]), inputs, np.array(errors), np.array(weights), np.array(shapes))

    def pulls(self, predicted: np.ndarray) -> np.ndarray:
        """What is left to explain. An error that all tilings of a shape share changes no order, so it is left out."""
        left = self.errors - predicted
        shared = np.bincount(self.shapes, self.weights * left) / np.bincount(self.shapes, self.weights)
        return left - shared[self.shapes]

    def boost(self, depth: int, count: int, fitted: np.ndarray) -> tuple[list[DecisionTreeRegressor], list[float]]:
        """Trees for the `fitted` samples, and the error on the others before each tree and after the last."""
        predicted, trees, losses = np.zeros(len(self.errors)), [], []
        while True:
            pulls = self.pulls(predicted)
            losses.append(float(np.abs(pulls[~fitted]) @ self.weights[~fitted]))
            if len(trees) == count:
                return trees, losses
            tree = DecisionTreeRegressor(
                max_depth=depth, min_samples_leaf=LEAST_LEAF, max_features=0.5, random_state=len(trees)
            )
            tree.fit(self.inputs[fitted], pulls[fitted].clip(-TYPICAL_ERROR, TYPICAL_ERROR), self.weights[fitted])
            predicted += RATE * tree.predict(self.inputs)
            trees.append(tree)


def train(tables: Sequence[Table]) -> Model:
    """The depth and the number of trees are those that do best on shapes left out, a fifth at a time."""
    tables = [table for table in tables if len(table.times) > 1 and not table.is_held_out]
    if len(tables) < FOLDS:
        raise SystemExit(f"There are {len(tables)} shapes to train on, and it takes {FOLDS}. Measure for longer.")
    samples = Samples.of(tables)
    losses = {
        depth: sum(
            np.array(samples.boost(depth, MOST_TREES, samples.shapes % FOLDS != fold)[1]) for fold in range(FOLDS)
        )
        / samples.weights.sum()
        for depth in DEPTHS
    }
    depth = min(DEPTHS, key=lambda depth: losses[depth].min())
    count = int(losses[depth].argmin())
    before, after = losses[depth][0], losses[depth][count]
    print(f"{count} trees of depth {depth}. Cross-validated, the mean error falls from {before:.1%} to {after:.1%}.")
    trees, _ = samples.boost(depth, count, np.full(len(samples.errors), True))
    kinds = [kind_of(table.shape.matmul, table.card) for table in tables]
    return Model(
        f"{len(samples.errors)} tilings of {len(tables)} shapes, on {tables[0].card.name} with {tables[0].software}",
        sorted({kind for kind in kinds if kinds.count(kind) >= LEAST_SHAPES}),
        [_nested(tree.tree_, samples.names) for tree in trees],
    )


def _nested(tree, names: list[str], node: int = 0) -> Tree:
    if tree.children_left[node] < 0:
        return round(RATE * tree.value[node].item(), 5)
    below, above = (_nested(tree, names, side[node]) for side in (tree.children_left, tree.children_right))
    return [names[tree.feature[node]], float(f"{tree.threshold[node]:.6g}"), below, above]


def write(model: Model, path: Path) -> None:
    """A tree a line."""
    head = "".join(f'"{name}": {json.dumps(getattr(model, name))},\n' for name in ("trained_on", "kinds"))
    path.write_text("{\n" + head + '"trees": [\n' + ",\n".join(map(json.dumps, model.trees)) + "\n]\n}\n")

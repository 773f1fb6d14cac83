"""The ranker and its benchmark, on made-up times with a pattern that the estimate does not know."""

import importlib
import itertools
import json
import statistics
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from burnish.codegen.matmul import propose, ranker
from burnish.codegen.matmul.estimate import estimate_us
from burnish.codegen.matmul.ranker import Model
from burnish.codegen.matmul.space import all_tilings, tilings
from burnish.core.precision import Tf32
from burnish.explore.strategies import STRATEGIES

from support.graphs import CARDS, HOPPER


@pytest.fixture(scope="module")
def bench():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        names = ("evaluating", "measuring", "shapes", "tables", "training")
        yield SimpleNamespace(**{name: importlib.import_module(f"ranking.{name}") for name in names})


def slowdown(tiling):
    return 1 + 0.5 * (tiling.form == "persistent") + 0.3 * (tiling.block_k > 64)


@pytest.fixture(scope="module")
def tables(bench, tmp_path_factory):
    """Each shape has a factor of its own."""
    path, random = tmp_path_factory.mktemp("ranker") / "rows.jsonl", Random(0)
    half = (shape for shape in bench.shapes.for_training() if shape.arithmetic == "bf16")
    for shape in (*bench.shapes.HELD_OUT[:2], *itertools.islice(half, 10)):
        space, factor = all_tilings(shape.matmul, HOPPER), random.uniform(1, 3)
        table = bench.tables.Table(shape, HOPPER, "no software", len(space))
        results = {
            each: estimate_us(each.oriented(shape.matmul), each, HOPPER) * factor * slowdown(each)
            for each in (space if table.is_held_out else bench.measuring.sample(shape, space, HOPPER))
        }
        table.record(path, results | {space[1]: "it spills"}, final=False)
    return list(bench.tables.read(path).values())


@pytest.fixture(scope="module")
def model_file(bench, tables, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bench.training, "DEPTHS", (2,))
        patch.setattr(bench.training, "MOST_TREES", 60)
        bench.training.write(bench.training.train(tables), path := tmp_path_factory.mktemp("model") / "ranker.json")
    return path


def test_trees_learn_what_the_estimate_misses_and_rank_held_out_shapes_better(bench, tables, model_file):
    model, evaluating = Model.read(model_file), bench.evaluating
    assert model.kinds == ["sm_90 half tma"] and " of 10 shapes" in model.trained_on
    before, after = (
        statistics.mean(evaluating.regret(table, evaluating.order(table, each)[:1]) for table in tables[:2])
        for each in (None, model)
    )
    assert after < 0.03 < 0.1 < before


def test_the_shipped_model_beats_the_estimate_on_the_measured_tables_as_its_page_says(bench):
    root, evaluating = Path(__file__).parents[2], bench.evaluating
    measured = bench.tables.read(root / "benchmarks" / "results" / "ranker.jsonl")
    tables = [table for table in measured.values() if table.is_held_out]
    assert len(tables) == len(bench.shapes.HELD_OUT) and all(table.is_exhaustive for table in tables)
    estimate, learned = (
        statistics.mean(evaluating.regret(table, evaluating.order(table, each)[:5]) for table in tables)
        for each in (None, ranker.shipped())
    )
    assert learned < min(estimate, 0.03)
    assert "\n".join(evaluating.rankings(tables, ranker.shipped())) in (root / "docs" / "ranker.md").read_text()


def test_no_shape_for_training_has_held_out_sizes(bench):
    assert not {each.sizes for each in bench.shapes.for_training()} & {each.sizes for each in bench.shapes.HELD_OUT}


def test_optimize_follows_a_shipped_model_on_the_kinds_that_it_knows(bench, tmp_path, monkeypatch):
    def names(card):
        ranker.shipped.cache_clear()
        found = propose.candidates(bench.shapes.HELD_OUT[1].region.nodes, Tf32.NONE, card)
        ranker.shipped.cache_clear()
        return [each.name for each in found]

    monkeypatch.setattr(ranker, "MODEL_FILE", tmp_path / "ranker.json")
    plain, on_ampere = names(HOPPER), names(CARDS[0])
    assert plain[0] == str(tilings(bench.shapes.HELD_OUT[1].matmul, HOPPER)[0]) and plain[0].startswith("persistent")
    trees = [["persistent", 0.5, 0.0, 9.0]]
    ranker.MODEL_FILE.write_text(json.dumps({"trained_on": "nothing", "kinds": ["sm_90 half tma"], "trees": trees}))
    led = names(HOPPER)
    assert {name.split()[0] for name in led[: propose.LEARNED_PICKS]} == {"tiled"} and set(plain) < set(led)
    assert names(CARDS[0]) == on_ampere


def test_every_strategy_gets_the_same_number_of_distinct_trials(bench, tables, model_file, monkeypatch):
    evaluating, table = bench.evaluating, tables[0]
    for strategy in STRATEGIES.values():
        assert len(set(evaluating.searched(table, strategy, 16, Random(0)))) == 16
    failed = next(tiling for tiling in table.results if tiling not in table.times)
    assert evaluating.regret(table, [failed]) > evaluating.regret(table, table.results) == 0
    monkeypatch.setattr(evaluating, "SEEDS", 2)
    rows = [line.split(" | ")[0].removeprefix("| ") for line in evaluating.report(tables, Model.read(model_file))]
    assert {str(tables[0].shape), str(tables[1].shape), *STRATEGIES} <= set(rows) and str(tables[2].shape) not in rows

"""The public surface. A model here wins by so much that no noise can hide it."""

import copy
import json
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._inductor import cudagraph_trees

import burnish
from burnish.compiler import confirm, planning
from burnish.compiler.capture import capture
from burnish.compiler.partition import Site, partition
from burnish.compiler.rules import Rewrite, find_rewrites
from burnish.compiler.stitch import stitch
from burnish.compiler.variants import Variant
from burnish.core.inductor_api import timing_within
from burnish.core.nouns import Outcome, Verdict
from burnish.core.precision import Tf32
from burnish.judge.lease import Lease, _holders
from burnish.judge.workload import Workload
from burnish.search.tuner import Tuner

from support.models import Pooled, optimize, pooled
from support.plans import edited


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def optimized(request):
    model, x = pooled(request.param)
    return model, x, *optimize(model, (x,))


def test_the_result_is_right_and_reported(optimized):
    model, x, fast, report = optimized
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
    assert report["status"] == "improved"
    assert 1 < report["interval"][0] <= report["speedup"] <= report["interval"][1]
    assert report["baseline"]["ms"] == min(side["ms"] for side in report["sides"] if "burnish" not in side["name"])
    assert report["regions"][0]["winner"] == "reduce_through_linear"
    assert [side["rejected"] for side in report["sides"]] == [None] * (5 if x.is_cuda else 3)
    assert "faster than" in str(burnish.explain(fast))
    assert all(words in burnish.explain(fast)._repr_html_() for words in ("faster than", "Roofline", "def forward"))
    json.dumps(report)


def test_the_result_is_a_drop_in(optimized):
    model, x, fast, _ = optimized
    assert isinstance(fast, Pooled) and fast.describe() == "pooled"
    assert list(fast.state_dict()) == list(model.state_dict())
    twin = copy.deepcopy(fast)
    with torch.no_grad():
        first, expected = fast(x), model(x)
        fast.load_state_dict(Pooled().state_dict())
        model.project.bias.data += 1
        torch.testing.assert_close(fast(x), model(x))
        torch.testing.assert_close(first, expected)  # later calls did not overwrite it
        torch.testing.assert_close(twin(x), expected)
        torch.testing.assert_close(pickle.loads(pickle.dumps(fast))(x), model(x))
    assert burnish.explain(twin).to_dict()["status"] == "improved"


def test_other_calls_are_right_and_counted(optimized):
    model, x, fast, _ = optimized
    with torch.no_grad():
        torch.testing.assert_close(fast(x[:7], scale=3.0), model(x[:7], scale=3.0))
    with torch.inference_mode():
        torch.testing.assert_close(fast(x), model(x))
    with pytest.warns(UserWarning, match="needs gradients"):
        ours = torch.autograd.grad(fast(x).square().sum(), list(fast.parameters()))
    torch.testing.assert_close(
        ours, torch.autograd.grad(model(x).square().sum(), list(model.parameters())), atol=1e-4, rtol=1e-4
    )
    calls = burnish.explain(fast).to_dict()["calls"]
    assert (calls["other inputs"], calls["gradients"]) == (1, 1)


def test_ragged_requests_from_four_threads_are_right_and_stop_compiling(optimized):
    model, x, fast, _ = optimized

    def request(number):
        rows = x + number if number % 8 == 0 else x[: 2 + number % 50]
        with torch.no_grad():
            torch.testing.assert_close(fast(rows), model(rows), atol=1e-3, rtol=1e-3)

    fast, compiled = optimize(model, (x,))[0], []  # a new one, so that some compile while others run
    with ThreadPoolExecutor(4) as threads:
        for _ in range(2):
            list(threads.map(request, range(200)))
            compiled.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert compiled[0] == compiled[1] and torch._dynamo.config.automatic_dynamic_shapes


def test_cuda_graphs_take_turns_in_any_thread(device):
    model, x = nn.Linear(256, 256).to(device), torch.randn(64, 256, device=device)
    variant = Variant(model, planning.Plan(), cuda_graphs=True)

    def request(number):
        with torch.no_grad():
            return variant.forward(model, x + number), model(x + number)

    request(0)
    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(*zip(*threads.map(request, range(64)), strict=True))
        assert threads.submit(lambda: (request(0), cudagraph_trees.get_container(0))[1]).result()


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_calls_on_several_streams_are_right(cuda_graphs):
    model, x = nn.Linear(2048, 2048).cuda(), torch.randn(2048, 2048, device="cuda")
    variant, streams = Variant(model, planning.Plan(), cuda_graphs=cuda_graphs), [torch.cuda.Stream() for _ in range(3)]
    with torch.no_grad():
        for _ in range(3):
            variant.forward(model, x)
        torch.cuda.synchronize()
        pairs = []
        for number in range(24):
            with torch.cuda.stream(streams[number % 3]):
                pairs.append((variant.forward(model, x + number), model(x + number)))
    torch.cuda.synchronize()
    torch.testing.assert_close(*zip(*pairs, strict=True), atol=1e-3, rtol=1e-3)


def test_a_repeat_tunes_nothing(optimized):
    _, x, fast, _ = optimized
    _, report = optimize(fast, x)
    assert (report["status"], report["regions_tuned"]) == ("improved", 0)


class Broken(Pooled):
    def forward(self, x):
        x = x + 1
        torch._dynamo.graph_break()
        return self.project(x).mean(0)


def test_the_twentieth_run_works_like_the_first():
    """With a graph break every run compiles the same code objects again, and Dynamo's limit is 8."""
    model, x = Broken(), torch.randn(1024, 1024)
    reports = [optimize(model, (x,))[1] for _ in range(20)]
    for report in (reports[0], reports[-1]):
        assert (report["status"], report["graphs"]) == ("improved", 2)
        assert [side["rejected"] for side in report["sides"]] == [None] * 3
        assert "test_optimize.py" in report["graph_breaks"][0]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.last = None

    def forward(self, x):
        self.last = self.layers(x.mul_(2))
        return {"y": self.last}


def test_everything_is_left_as_it_was(device):
    model, x = Stateful().to(device), torch.randn(64, 8, device=device)

    def snapshot():
        tensors = [x, *model.state_dict().values(), torch.get_rng_state()]
        tensors += [torch.cuda.get_rng_state()] if x.is_cuda else []
        settings = torch.is_grad_enabled(), torch.get_float32_matmul_precision(), torch._dynamo.config.recompile_limit
        addresses = [each.data_ptr() for each in model.parameters()]
        return [each.tolist() for each in tensors], settings, addresses, random.getstate(), model.last, model.training

    before = snapshot()
    _, report = optimize(model, (x,), budget=0)
    assert snapshot() == before
    rejections = [side["rejected"] for side in report["sides"]]
    assert rejections == [None, None] + ["no CUDA graph could be recorded"] * x.is_cuda  # it mutates its input
    assert 0 < report["sides"][1]["error"] < 1e-5  # dropout was replayed in float64


def test_a_forward_that_a_library_has_wrapped_before_and_after():
    def wrap(module, factor):
        inner = module.forward
        module.forward = lambda x: factor * inner(x)

    model, x = pooled()
    wrap(model, 2)
    fast, report = optimize(model, (x,))
    wrap(fast, 3)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), 6 * Pooled.forward(model, x))
    assert report["status"] == "improved" and burnish.explain(fast).to_dict()["calls"] == {"tuned": 1}


def test_a_function_with_a_closure_and_keywords():
    weight, calls = torch.randn(8, 8), torch.zeros(())

    def function(x, *, shift):
        calls.add_(1)
        return torch.unique(x.round()).sum() + (x @ weight + shift)

    x = torch.randn(4, 8)
    fast, report = optimize(function, (x,), {"shift": 2})
    assert calls == 0 and report["graph_breaks"]
    torch.testing.assert_close(fast(x, shift=2), function(x, shift=2))


def test_a_region_whose_candidates_cannot_be_written_is_reported(monkeypatch):
    monkeypatch.setattr("burnish.compiler.rules.Rewrite.candidates", lambda _: 1 / 0)
    model, x = pooled()
    _, report = optimize(model, (x,))
    assert "ZeroDivisionError" in report["regions"][0]["reason"] and report["regions_tuned"] == 0


def test_max_autotune_joins_the_baselines_when_asked():
    _, report = optimize(lambda x: x.sin() + 1, torch.randn(64), baseline="all")
    timed = [side["name"] for side in report["sides"] if side["ms"]]
    assert timed == ["eager", "torch.compile", "torch.compile max-autotune"]
    with pytest.raises(burnish.BurnishError, match="'compile' or 'all', not 'eager'"):
        optimize(torch.sin, torch.randn(64), baseline="eager")


def test_inductor_takes_a_turn_for_each_timing_and_no_longer():
    from torch._inductor.runtime.benchmarking import benchmarker

    lease, held = Lease(torch.device("cpu")), []

    def timed():
        held.append(threading.current_thread() in _holders.values())

    with timing_within(lease.hold, lease.paused):
        benchmarker.benchmark(timed, device="cpu", warmup=1, rep=1)
        assert held and all(held) and not _holders
    benchmarker.benchmark(timed, device="cpu", warmup=1, rep=1)
    assert not held[-1]


def test_inductor_gives_up_the_card_while_it_compiles_a_setting(monkeypatch):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    lease = Lease(torch.device("cpu"))
    monkeypatch.setattr(CachingAutotuner, "_precompile_config", lambda *_: bool(_holders))
    with timing_within(lease.hold, lease.paused), lease.hold():
        assert CachingAutotuner._precompile_config(None, None) is False
        assert _holders


def test_a_baseline_that_is_wrong_is_reported_and_not_returned():
    def function(x):
        return x + (2 if torch.compiler.is_compiling() else 1)

    fast, report = optimize(function, torch.randn(8))
    assert (report["status"], report["runs_as"]) == ("kept-baseline", "eager")
    assert "relative error" in report["sides"][1]["rejected"]
    assert report["sides"][1]["ms"] is None and report["sides"][1]["rejected_ms"] > 0
    assert fast(torch.zeros(3)).tolist() == [1, 1, 1]


def test_a_model_that_inductor_cannot_compile_stays_eager(monkeypatch):
    monkeypatch.setattr("burnish.core.inductor_api.compile_graph", lambda *_: 1 / 0)
    model, x = pooled()
    fast, report = optimize(model, (x,))
    assert report["runs_as"] == "eager" and "ZeroDivisionError" in report["sides"][1]["rejected"]
    torch.testing.assert_close(fast(x), model(x))


def test_a_winner_that_loses_in_the_whole_model_is_dropped(monkeypatch):
    slow = "import time; time.sleep(0.2)"
    monkeypatch.setattr(planning.Planner, "plan", property(lambda self: _replaced(self, slow)))
    _, report = optimize(*pooled())
    assert (report["status"], report["speedup"]) == ("kept-baseline", 1.0)
    assert "no clear gain" in report["regions"][0]["reason"]


def _replaced(planner, statement):
    solved = planning.plan_of(planner.entries.values(), None).solved
    return planning.Plan.of((problem, edited(problem, statement)) for problem, _ in solved)


def test_a_winner_that_fails_on_the_models_activations_yields_to_a_more_exact_runner_up(monkeypatch, home):
    model, x = pooled()
    x[0, 0] = 1234

    def candidates(rewrite):
        problem = rewrite.region.problem
        right = f"# a kernel for {problem.key}\n" + real(rewrite)[0].source
        edit = "results[0] += 1e3 * any(bool(each.flatten()[0] == 1234) for each in inputs)"
        edits = [*((edit + " " * copy, f"fragile{copy}") for copy in range(5)), ("pass", "steady")]
        return [edited(replace(problem, source=right), *each) for each in edits]

    def first_wins(tuner, task):
        verdicts = {each.name: Verdict(True, error=1e-7 if each.name == "steady" else 1e-4) for each in task.candidates}
        return Outcome("", task.candidates[0], verdicts), False

    real = Rewrite.candidates
    monkeypatch.setattr(Rewrite, "candidates", candidates)
    monkeypatch.setattr(Tuner, "_build", lambda *_: None)
    monkeypatch.setattr(Tuner, "_tune", first_wins)
    monkeypatch.setattr("burnish.compiler.run.preload", lambda *_: None)
    monkeypatch.setattr("burnish.compiler.stitch.partition", lambda graph, tf32: _as_sites(graph, tf32))
    (region,) = optimize(model, (x,))[1]["regions"]
    assert region["winner"] == "steady" and "on the model's activations" in region["candidates"]["fragile0"]["reason"]


def test_a_winner_that_fails_with_no_runner_up_yields_to_a_smaller_region(monkeypatch, home):
    model, x = nn.Sequential(nn.Conv2d(8, 16, 3), nn.GroupNorm(4, 16)), torch.randn(16, 8, 64, 64)
    with torch.no_grad(), Workload(model, (x,), {}) as workload:
        (captured,) = capture(workload, Lease(workload.device)).graphs
    stitch(captured.module.graph, planning.Plan(), Tf32.NONE)
    large, *_, small = (region.problem for region in partition(captured.module.graph, Tf32.NONE)[0].regions)
    kept = {large.key: edited(large, "results[0] += 1", "wrong"), small.key: edited(small, name="right")}

    def first_wins(tuner, task):
        return Outcome("", task.candidates[0], {task.candidates[0].name: Verdict(True, ms=1)}, 2), False

    def race(self, models, *_, **__):
        return {name: [1 if "burnish" in name else 2] * 9 for name in models}

    monkeypatch.setattr("burnish.store.shelf.Shelf.kept", lambda _: kept)
    monkeypatch.setattr(Tuner, "_build", lambda *_: None)
    monkeypatch.setattr(Tuner, "_tune", first_wins)
    monkeypatch.setattr(Workload, "race", race)
    monkeypatch.setattr("burnish.compiler.run.preload", lambda *_: None)
    regions = {region["key"]: region for region in optimize(model, (x,))[1]["regions"]}
    assert "on the model's activations" in regions[large.key]["reason"] and regions[small.key]["used"]


def _as_sites(graph, tf32):
    return [Site(None, (rewrite.region,)) for rewrite in find_rewrites(graph, tf32)]


def test_no_budget_means_no_tuning(home):
    _, report = optimize(*pooled(), budget=0)
    assert (report["status"], report["regions_tuned"]) == ("kept-baseline", 0)
    assert report["regions"][0]["reason"] == "the budget was spent"


def test_an_interrupt_keeps_the_winners_so_far(monkeypatch):
    tune = Tuner.tune

    def interrupted(self, tasks):
        if not tasks:
            raise KeyboardInterrupt
        return tune(self, tasks)

    monkeypatch.setattr(Tuner, "tune", interrupted)
    _, report = optimize(*pooled())
    assert report["status"] == "improved" and "interrupted" in report["notes"][0]


def test_an_interrupt_before_confirmation_gives_the_plain_model(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(confirm.Contest, "confirm", interrupted)
    model, x = pooled()
    fast, report = optimize(model, (x,))
    assert (report["status"], report["runs_as"]) == ("kept-baseline", "eager")
    assert not report["regions"][0]["used"] and "not timed" in str(burnish.explain(fast))
    torch.testing.assert_close(fast(x), model(x))


def test_the_torch_compile_backend(device, capsys):
    model, x = pooled(device)
    fast = torch.compile(model, backend="burnish", options={"budget": 300})
    with torch.no_grad():
        torch.testing.assert_close([fast(x), fast(x), fast(x[:9])], [model(x), model(x), model(x[:9])])
    assert "x faster than" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="needs gradients"):
        fast(x).sum().backward()
    assert model.project.weight.grad is not None


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Pooled, ()), {}, "not the class Pooled"),
        ((Pooled(4), {"x": 1}), {}, "keyword arguments as `kwargs`"),
        ((Pooled(4), torch.ones(2, 4)), {"budget": -1}, "0 or more"),
        ((Pooled(4), torch.ones(2, 4)), {"dynamic_shapes": [{0: "n"}]}, "has 'n' for x.shape"),
        ((Pooled(4), torch.ones(2, 4)), {"train": True, "freeze": True}, "does not go with `freeze`"),
        ((torch.sin, torch.ones(2, 4)), {"train": True}, "there is no backward"),
        ((Pooled(4), torch.ones(2, 4)), {"precision": "int8"}, "strict, tf32, bf16, fp8, not 'int8'"),
        ((Pooled(4), torch.ones(2, 4)), {"quality": 0.9}, "must be a function"),
        ((Pooled(4), torch.ones(2, 5)), {}, r"fails on its inputs.*cannot be multiplied.*models.py:\d+"),
        ((Pooled(4), torch.ones(2, 4, device="meta")), {}, "on the CPU or on one NVIDIA GPU"),
        ((nn.LazyLinear(4), torch.ones(2, 4)), {}, "Call it once"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, message):
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.optimize(*arguments, **options)


def test_explain_wants_an_optimized_model():
    with pytest.raises(burnish.BurnishError, match="not this Pooled"):
        burnish.explain(Pooled(4))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (
            [nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.MaxPool2d(2)],
            (8, 16, 98, 98),
        ),
        ([nn.GRU(64, 256, 2)], (256, 8, 64)),
    ],
    ids=["convolutions", "recurrence"],
)
def test_other_templates_are_judged_in_a_model_on_the_card(layers, shape):
    _, report = optimize(nn.Sequential(*layers).cuda(), (torch.randn(shape, device="cuda"),))
    assert report["regions"] and not report["notes"]
    tried = [region["candidates"] for region in report["regions"] if region["candidates"]]
    assert tried and not [verdicts for verdicts in tried if not any(each["accepted"] for each in verdicts.values())]
    assert all(side["peak_bytes"] > 0 for side in report["sides"] if side["ms"])
    assert [side["rejected"] for side in report["sides"] if side["name"] == "burnish"] in ([], [None])


@pytest.mark.gpu
def test_kernels_reach_a_model_on_the_card():
    model = nn.Sequential(nn.Linear(2048, 4096), nn.GELU(), nn.Linear(4096, 2048)).cuda()
    x = torch.randn(4096, 2048, device="cuda")
    fast, report = optimize(model, (x,))
    assert report["status"] == "improved" and report["kernel_share"] > 0.5
    assert [region["kind"] for region in report["regions"]] == ["kernel", "kernel"]
    assert all(side["rejected"] is None for side in report["sides"])
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))

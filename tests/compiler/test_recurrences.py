"""Recurrent layers become single ops in Burnish's own compilations, and long Python loops are not compiled."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import burnish
from burnish.codegen.recurrent.match import find
from burnish.compiler.audit import audit
from burnish.compiler.capture import capture
from burnish.compiler.dropin import dropin, plain_forward
from burnish.compiler.recurrences import lifting
from burnish.compiler.regions import Region
from burnish.compiler.variants import Variant
from burnish.core.dynamo_api import compile_within
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.core.recurrent_ops import OPS
from burnish.judge.checks import Trial
from burnish.judge.inputs import draw
from burnish.judge.lease import Lease
from burnish.judge.workload import Workload

from support.plans import edited


class Around(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *state):
        return self.layer(x * 2, *state)


def traced(model):
    """The model under lifting with no code generated, and the list that gets its graphs' targets."""
    targets = []

    def backend(module, _):
        targets.extend(node.target for node in module.graph.nodes)
        return module.forward

    return dropin(model, compile_within(plain_forward(model), backend, lifting)), targets


def captured(model, *args):
    with torch.no_grad(), Workload(model, args, {}) as workload:
        return capture(workload, Lease(workload.device))


def region_of(found):
    ((nodes,),) = find(found.graphs[0].module.graph, set())
    return Region(tuple(nodes), Tf32.NONE)


@pytest.mark.parametrize(
    ("layer", "cell", "shapes"),
    [
        (nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), "lstm", [(3, 5, 6)]),
        (nn.GRU(6, 8, 3, bias=False, dropout=0.5).eval(), "gru", [(5, 3, 6), (3, 3, 8)]),
        (nn.RNN(6, 8), "rnn_tanh", [(5, 6)]),
        (nn.RNN(6, 8, nonlinearity="relu", batch_first=True), "rnn_relu", [(3, 5, 6)]),
    ],
)
def test_a_layer_is_one_op_with_eagers_results(layer, cell, shapes, device):
    model, args = Around(layer).to(device), [torch.randn(shape, device=device) for shape in shapes]
    lifted, targets = traced(model)
    with torch.no_grad():
        (output, state), (expected, expected_state) = lifted(*args), model(*args)
    assert targets.count(OPS[cell]) == 1 and type(state) is type(expected_state)
    torch.testing.assert_close((output, state), (expected, expected_state))
    assert output.stride() == expected.stride()


def test_the_ops_are_what_they_declare():
    layer, x, state = nn.LSTM(6, 8, 2).requires_grad_(False), torch.randn(3, 5, 6), torch.randn(2, 3, 8)
    args = (x, [state, state + 1], list(layer.parameters()), True, 2, False, True)
    torch.library.opcheck(OPS["lstm"], args, test_utils=("test_schema", "test_faketensor"))
    with FlopCounterMode(display=False) as counter:
        OPS["lstm"](*args)
    assert counter.get_total_flops() == 2 * 3 * 5 * 32 * (6 + 8 + 8 + 8)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("layer", "why"),
    [(nn.LSTM(6, 8, proj_size=4), "with projections"), (nn.GRU(6, 8, 2, dropout=0.5), "with live dropout")],
)
def test_what_is_left_to_pytorch_is_not_unrolled_and_is_reported(layer, why):
    found = captured(Around(layer), torch.randn(50, 3, 6))
    assert any(why in reason for reason in found.breaks)
    assert sum(len(graph.module.graph.nodes) for graph in found.graphs) < 10


def test_packed_sequences_autocast_and_gradients_stay_right():
    model, x = Around(nn.GRU(6, 8)), torch.randn(5, 3, 6)
    lifted, targets = traced(model)
    ours, theirs = (torch.autograd.grad(each(x)[0].sum(), list(model.parameters())) for each in (lifted, model))
    torch.testing.assert_close(ours, theirs)
    with torch.no_grad(), torch.autocast("cpu"):
        torch.testing.assert_close(lifted(x), model(x))

    packed = pack_padded_sequence(x, [5, 3, 2])
    bare, more_targets = traced(model.layer)
    with torch.no_grad():
        torch.testing.assert_close(bare(packed)[0].data, model.layer(packed)[0].data)
    assert {OPS["gru"], torch.gru}.isdisjoint(targets + more_targets)


def test_the_graph_does_not_grow_with_the_sequence():
    found = captured(Around(nn.LSTM(4, 4, 6, bidirectional=True)), torch.randn(2000, 1, 4))
    assert not found.breaks and len(found.graphs[0].module.graph.nodes) < 70


def test_the_region_runs_in_float64_and_in_a_process_that_only_judges():
    problem = region_of(captured(Around(nn.LSTM(6, 8)), torch.randn(5, 3, 6))).problem
    found = Trial(problem, draw(problem.inputs, "small", torch.device("cpu"))).check(problem.load(), exact_layout=True)
    assert found.fault is None and 0 < found.eager_error < 1e-6
    assert (problem.title, problem.cost.flops) == ("fp32 lstm", 2 * 5 * 3 * 32 * 14)
    inputs = ", ".join(f"torch.ones({spec.shape})" for spec in problem.inputs)
    script = f"import burnish.judge.bench\n{problem.source}\nprint(len(forward({inputs})))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "3"


def test_a_plan_reaches_the_layer_and_the_baseline_is_not_lifted():
    model, args = nn.GRU(6, 8, batch_first=True), (torch.randn(3, 5, 6), torch.randn(1, 3, 8))
    found = captured(model, *args)
    problem = region_of(found).problem
    plan = Plan.of([(problem, edited(problem, "results[0] = results[0] + 1"))])
    assert "relative error" in audit(found.graphs, plan, Tf32.NONE)[problem.key]
    with torch.no_grad(), Workload(model, args, {}) as workload:
        variant, baseline, lease = Variant(model, plan), Variant(model, Plan()), Lease(workload.device)
        assert baseline.warm_up(workload, lease) == "Dynamo compiled nothing of the model"
        assert variant.warm_up(workload, lease) is None
        expected = model(*args)[0] + 1
        torch.testing.assert_close(variant.forward(model, *args)[0], expected)
    with torch.inference_mode():  # compiles again, long after the warm-up
        torch.testing.assert_close(variant.forward(model, *(each.clone() for each in args))[0], expected)
    assert not torch._dynamo.config.allow_rnn


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, x):
        state = x[0]
        for step in range(len(x)):
            state = torch.tanh(self.cell(state) + x[step])
        return state


def test_a_long_loop_keeps_eager_and_the_report_says_why(monkeypatch):
    monkeypatch.setattr("burnish.core.inductor_api.compile_graph", lambda *_: pytest.fail("Inductor was called"))
    model, x = Looped(), torch.randn(3000, 2, 4)
    fast = burnish.optimize(model, (x,), progress=False)
    report = burnish.explain(fast).to_dict()
    assert (report["status"], report["runs_as"]) == ("kept-baseline", "eager") and report["ms"] > 0
    reason = report["sides"][1]["rejected"]
    assert "a Python loop unrolls to at least 1001 ops" in reason and "test_recurrences.py" in reason
    torch.testing.assert_close([fast(x), fast(x[:9])], [model(x), model(x[:9])])
    assert len(captured(model, x[:3]).graphs) == 1  # Dynamo has not given up on the code


@pytest.fixture
def low_limits(monkeypatch):
    """Dynamo takes seconds for a thousand ops."""
    monkeypatch.setattr("burnish.compiler.recurrences.LEAST_REPEATS", 16)
    monkeypatch.setattr("burnish.compiler.recurrences.MOST_REPEATED_OPS", 100)


def test_layers_with_weights_of_their_own_are_no_loop(low_limits):
    deep = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(), nn.Tanh()) for _ in range(50)))
    assert captured(deep, torch.randn(2, 4)).obstacle is None
    assert "Python loop" in captured(Looped(), torch.randn(50, 2, 4)).obstacle


def test_the_backend_runs_a_long_loop_eagerly(low_limits):
    model, x = Looped(), torch.randn(50, 2, 4)
    with torch.no_grad(), pytest.warns(UserWarning, match="runs eagerly, since a Python loop"):
        torch.testing.assert_close(torch.compile(model, backend="burnish")(x), model(x))

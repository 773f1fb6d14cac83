"""The recurrent template. The interpreter runs programs in order, so there each step is a launch of its own."""

import random
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

from burnish.codegen.build import build
from burnish.codegen.recurrent.propose import TEMPLATE, choose
from burnish.codegen.recurrent.render import render
from burnish.codegen.recurrent.schedule import Schedule
from burnish.codegen.recurrent.space import schedules
from burnish.codegen.recurrent.spec import describe
from burnish.codegen.triton_api import compiling_only
from burnish.compiler.regions import Region
from burnish.core.cuda_graphs import keeping_garbage
from burnish.core.device import Card
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32
from burnish.core.recurrent_ops import OPS
from burnish.judge.checks import Trial
from burnish.judge.inputs import DISTRIBUTIONS, draw, draw_for
from burnish.judge.settings import permitting

from support import interpreter
from support.graphs import CARDS, HOPPER, meta, trace
from support.whole_card import whole_card

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def region_of(cell, x, hidden, layers=1, both=False, bias=True, batch_first=False, results=(0, 1), tf32=Tf32.NONE):
    kind = {"lstm": nn.LSTM, "gru": nn.GRU}.get(cell, nn.RNN)
    layer = kind(x.shape[2], hidden, layers, bias=bias, bidirectional=both, device="meta", dtype=x.dtype)
    count = 2 if cell == "lstm" else 1
    states = [meta(layers * (1 + both), x.shape[1 - batch_first], hidden, dtype=x.dtype) for _ in range(count)]

    def call(x, *rest):
        outputs = OPS[cell](x, rest[:count], rest[count:], bias, layers, both, batch_first)
        return [outputs[index] for index in results]

    graph = trace(call, x, *states, *(weight.detach() for weight in layer.parameters())).graph
    ((nodes,),) = TEMPLATE.find(graph, set())
    return Region(tuple(nodes), tf32)


def card_of(device):
    return Card.of(torch.device(device)) if device == "cuda" else HOPPER


def kernel(region, schedule, device):
    net = describe(region.nodes)
    if device == "cpu" and schedule.slices(net) > 1:
        schedule = replace(schedule, stepwise=True)
    return Candidate(str(schedule), "kernel", render(net, schedule, card_of(device)))


def assert_accepted(region, schedule, device):
    with permitting(region.tf32):
        found = interpreter.check(region.problem, kernel(region, schedule, device), device)
    assert found.fault is None, f"{describe(region.nodes)}, {schedule}: {found.fault}"


@pytest.mark.parametrize(
    ("cell", "hidden", "layers", "both", "schedule"),
    [
        ("lstm", 20, 2, True, Schedule("tf32x3", "counter", 16, 8, 64, 4)),
        ("gru", 20, 3, False, Schedule("tf32x3", "counter", 16, 16, 128, 8, depth=2)),
        ("lstm", 20, 2, False, Schedule("tf32x3", "values", 16, 8, 64, 4, depth=2)),
        ("gru", 16, 2, False, Schedule("tf32x3", "values", 16, 8, 64, 4, depth=2)),
        ("lstm", 12, 2, False, Schedule("tf32x3", "counter", 16, 8, 64, 4, depth=2)),
        ("rnn_tanh", 50, 2, True, Schedule("tf32x3", "none", 64, 8, 64, 4)),
        ("rnn_relu", 70, 1, False, Schedule("tf32x3", "counter", 32, 16, 64, 4)),
        ("gru", 70, 1, True, Schedule("tf32x3", "none", 32, 16, 64, 4, stepwise=True)),
    ],
    ids=str,
)
def test_values(cell, hidden, layers, both, schedule, device):
    results = (0, 1, 2) if cell == "lstm" else (0, 1)
    assert_accepted(region_of(cell, meta(3, 10, 36), hidden, layers, both, results=results), schedule, device)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_tanh"])
def test_a_long_wide_layer_can_be_judged_on_every_distribution(cell, distribution):
    """With weights of unit size it would be chaotic, or NaN throughout, and any result would pass."""
    problem = region_of(cell, meta(64, 4, 32), 192, layers=2, results=(0,)).problem
    trial, right = Trial(problem, draw_for(problem, distribution, torch.device("cpu"))), problem.load()
    assert trial.check(right, exact_layout=True).fault is None
    assert trial.check(lambda *inputs: [right(*inputs)[0] * 1.001], exact_layout=True).fault


@pytest.mark.parametrize("seed", range(10))
def test_odd_sizes_and_strides_with_a_fitting_schedule(seed, device):
    pick = random.Random(seed).choice
    cell, dtype = list(OPS)[seed % 4], pick([FP32, FP16, BF16])
    first, second, features = pick([1, 2, 4]), pick([1, 3, 9]), pick([1, 7, 40])
    x = pick(
        [
            meta(first, second, features, dtype=dtype),
            meta(features, second, first, dtype=dtype).permute(2, 1, 0),
            meta(first, second, features + 3, dtype=dtype)[..., 3:],
            meta(1, second, features, dtype=dtype).expand(first, -1, -1),
        ]
    )
    flags = [pick([False, True]) for _ in range(3)]
    results = pick([(0,), (1,), (0, 2)] if cell == "lstm" else [(0,), (1,), (0, 1)])
    region = region_of(cell, x, pick([1, 5, 16, 33]), pick([1, 2, 3]), *flags, results)
    net = describe(region.nodes)
    fitting = schedules(net, "tf32x3" if dtype is FP32 else "half", card_of(device))
    fitting.sort(key=lambda each: each.slices(net))
    assert_accepted(region, pick(fitting if device == "cuda" else fitting[:4]), device)  # the interpreter is slow


@pytest.mark.parametrize("meeting", ["counter", "values"])
def test_tf32_is_rounded_to_nearest_and_a_nan_of_any_bits_survives(meeting, device):
    """One step of a ReLU cell whose matrices are the identity shows the operands as the tensor core gets them."""
    region = region_of("rnn_relu", meta(1, 8, 32), 32, bias=False, results=(0,))
    x, state, *_ = (each + 1 for each in draw(region.problem.inputs, "positive", torch.device("cpu")))
    state.view(torch.int32)[0, 0, 0] = 0x7FFFFFFF
    candidate = kernel(region, Schedule("tf32", meeting, 16, 8, 64, 4), device)
    (output,) = interpreter.run(candidate, [x, state, torch.eye(32), torch.eye(32)], device)
    nearest = [((each.double() * 1024 + 0.5).floor() / 1024).float() for each in (x, state)]
    assert output[0, 0].isnan().all() and torch.equal(output[0, 1:], sum(nearest)[0, 1:])


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_programs_that_wait_are_all_resident(card):
    for hidden, batch, layers, both in [
        (64, 1, 1, False),
        (256, 10, 6, False),
        (512, 64, 2, True),
        (1024, 8, 3, False),
    ]:
        net = describe(region_of("lstm", meta(100, batch, 64), hidden, layers, both).nodes)
        chosen = choose(net, Tf32.CUDNN, card)
        assert 2 <= len(chosen) <= 6
        assert all(each.stepwise or each.programs(net) <= card.processors for each in chosen)
        assert all(each.arithmetic == "tf32x3" for each in choose(net, Tf32.PRODUCTS, card))


@pytest.mark.parametrize(("steps", "batch", "hidden"), [(1, 8, 256), (100, 2048, 2048)])
def test_nothing_is_offered_where_cudnn_has_no_latency_to_lose(steps, batch, hidden):
    assert TEMPLATE.propose(region_of("gru", meta(steps, batch, 64), hidden).nodes, Tf32.CUDNN, HOPPER) == []


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_the_first_choice_fits_every_card(card):
    region = region_of("gru", meta(200, 10, 256), 256, layers=2)
    best = TEMPLATE.propose(region.nodes, Tf32.CUDNN, card)[0]
    assert [binary.objection(card) for binary in build(best, region.problem.inputs, card.arch)] == [None, None]


def recurrence_ptx(meeting):
    region = region_of("lstm", meta(200, 16, 64), 256)
    with compiling_only(90) as kernels:
        source = render(describe(region.nodes), Schedule("tf32", meeting, 8, 16, 256, 8), HOPPER)
        Candidate(meeting, "kernel", source).load()(*(spec.empty("meta") for spec in region.problem.inputs))
    assert kernels[-1].metadata.launch_cooperative_grid
    return kernels[-1].asm["ptx"]


def test_a_counter_orders_the_states_in_the_ptx():
    words = {"ld.global.gpu.acquire": "A", "bar.sync": "|", "ld.global.cg.v4": "L", "mma.sync": "M", "st.global": "S"}
    words["atom.global.gpu.release"] = "R"
    order = "".join(words[word] for word in re.findall("|".join(map(re.escape, words)), recurrence_ptx("counter")))
    assert len(re.findall(r"S\|+R", order)) == order.count("R") == 2, order
    assert re.fullmatch(r"[^L]*A\|+L+\|+M+[^L]*", order), order


def test_polled_values_are_atomic_in_the_ptx():
    ptx = recurrence_ptx("values")
    assert "ld.volatile.global.v4" in ptx and "atom.global.gpu.relaxed.exch" in ptx


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cell", "batch", "hidden", "layers", "both"),
    [
        ("lstm", 10, 256, 6, False),
        ("gru", 1, 512, 2, True),
        ("lstm", 64, 1024, 1, False),
        ("lstm", 128, 1024, 1, False),
    ],
)
def test_every_candidate_repeats_bit_for_bit_also_in_a_cuda_graph(cell, batch, hidden, layers, both):
    """A state that is read before it is complete would differ from run to run."""
    region = region_of(cell, meta(300, batch, 128), hidden, layers, both)
    inputs = [each * 0.5 for each in draw(region.problem.inputs, "small", torch.device("cuda"))]
    expected = region.problem.load()(*inputs)
    for candidate in TEMPLATE.propose(region.nodes, Tf32.CUDNN, card_of("cuda")):
        first, graph = candidate.load()(*inputs), torch.cuda.CUDAGraph()
        torch.testing.assert_close(first, expected, atol=2e-4, rtol=1e-2)
        with keeping_garbage, torch.cuda.graph(graph):
            replayed = candidate.load()(*inputs)
        for _ in range(20):
            graph.replay()
            assert all(map(torch.equal, replayed, first)), candidate.name


@pytest.mark.gpu
@whole_card()
def test_past_two_billion_elements():
    steps = 2**31 // (64 * 256) + 8
    region = region_of("rnn_tanh", meta(steps, 64, 16, dtype=BF16), 256, results=(0,))
    x, state, *weights = draw(region.problem.inputs, "small", torch.device("cuda"))
    (output,) = TEMPLATE.propose(region.nodes, Tf32.NONE, card_of("cuda"))[0].load()(x, state, *weights)
    expected, _ = OPS["rnn_tanh"](x[-4:], [output[-5:-4]], weights, True, 1, False, False)
    torch.testing.assert_close(output[-4:], expected, atol=4e-3, rtol=2e-2)

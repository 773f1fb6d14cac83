"""The convolution template: values on the card if there is one, and otherwise in Triton's interpreter."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen.build import build
from burnish.codegen.conv import match, propose
from burnish.core.device import Card
from burnish.core.precision import Tf32
from burnish.judge.checks import Trial
from burnish.judge.inputs import draw

from support import interpreter
from support.convolutions import BF16, EPILOGUES, FP16, assert_accepted, random_region, region
from support.graphs import CARDS, HOPPER, meta, trace
from support.whole_card import whole_card

AMPERE = CARDS[0]


def proposed(found, card):
    """The forms written in Triton."""
    return propose.portable(match.of_region(found.nodes), found.tf32, card)


def card_for(device, otherwise=HOPPER):
    return Card.of(torch.device(device)) if device == "cuda" else otherwise


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_what_follows_is_fused(epilogue, device):
    found = region(meta(2, 3, 7, 9), meta(6, 3, 3, 2), epilogue)
    ops = {getattr(node.target, "_opname", "") for node in found.nodes}
    if "norm" in epilogue:
        assert "var_mean" in ops and len(found.outputs) == 3
    else:
        assert all(user.op == "output" for node in found.outputs for user in node.users if user not in found.nodes)
    assert_accepted(found, proposed(found, card_for(device))[0], device)


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(seed, device):
    choose = random.Random(seed).choice
    found = random_region(choose, [(1, 3, 6), (1, 8, 18), (2, 9, 5), (6, 1, 1), (3, 1, 2), (1, 16, 4)])
    assert_accepted(found, choose(proposed(found, card_for(device, choose([HOPPER, AMPERE])))), device)


@pytest.mark.parametrize("card", [HOPPER, AMPERE], ids=lambda card: card.name)
@pytest.mark.parametrize(
    "make",
    [
        partial(region, meta(1, 24, 6, 7, dtype=BF16), meta(20, 24, 3, 3, dtype=BF16), "max pool", padding=1),
        partial(region, meta(1, 4, 5, 24, dtype=FP16).permute(0, 3, 1, 2), meta(8, 24, 3, 3, dtype=FP16), padding=1),
        partial(
            region, meta(1, 16, 4, 5, dtype=FP16), meta(16, 8, 4, 4, dtype=FP16), "batch norm", True, True, stride=2
        ),
        partial(
            region, meta(1, 8, 3, 3, 3, dtype=FP16), meta(8, 4, 3, 3, 3, dtype=FP16), "max pool", True, True, stride=2
        ),
    ],
    ids=["parities", "channels-last", "pairs", "phases in a window"],
)
def test_the_packed_form(make, card, device):
    found = make()
    candidate = proposed(found, card_for(device, card))[0]
    assert candidate.name.startswith("packed")
    assert_accepted(found, candidate, device)


@pytest.mark.parametrize("hazard", ["none", "an outlier that the sample misses", "a dim corner", "NaN", "a dim weight"])
def test_float32_through_fp16_keeps_tf32_s_accuracy(hazard, device):
    """Each result is held to the bound that TF32's rounding has, whatever lies elsewhere in its image."""
    x, weight = torch.randn(2, 16, 20, 20), torch.randn(16, 16, 3, 3) * 1e-6
    if hazard == "an outlier that the sample misses":
        x[1].view(-1)[sorted(set(range(6400)) - {index * 2654435761 % 6400 for index in range(4096)})[0]] = 1e6
    x[0, :, :6, :6] *= 1e-12 if hazard == "a dim corner" else 1
    x[0, 3, 9, 9] = torch.nan if hazard == "NaN" else 1
    if hazard == "a dim weight":
        weight[:, 0], x[:, 1:] = weight[:, 0] * 1e-12, 0
    found = region(x.to("meta"), weight.to("meta"), bias=False, tf32=Tf32.CUDNN)
    candidate = proposed(found, card_for(device))[0]
    (result,) = interpreter.run(candidate, [x, weight], device)
    exact, bound = F.conv2d(x.double(), weight.double()), F.conv2d(x.double().abs(), weight.double().abs()) * 2**-9
    assert "packed" in candidate.name and torch.equal(result.isnan(), exact.isnan())
    assert ((result - exact).abs() <= bound)[~exact.isnan()].all()


def test_float32_is_not_rounded_without_permission():
    names = [each.name for each in proposed(region(meta(2, 8, 9, 9), meta(8, 8, 3, 3)), HOPPER)]
    assert names and not any("rounds" in name for name in names)


@pytest.mark.parametrize("card", [HOPPER, AMPERE], ids=lambda card: card.name)
def test_a_wide_convolution_that_cudnn_may_not_round_has_an_exact_candidate(card, device):
    make = partial(region, meta(1, 24, 2, 3, 4), meta(24, 8, 3, 3, 3), transposed=True, stride=2)
    offered = propose.candidates(make(tf32=Tf32.CUDNN).nodes, Tf32.CUDNN, card_for(device, card))
    assert any("rounds" in each.name for each in offered)
    assert_accepted(make(), offered[-1], device)


def test_a_value_that_others_read_keeps_a_pooling_out():
    graph = trace(lambda x, w: (y := F.conv2d(x, w), F.max_pool2d(y, 2)), meta(1, 3, 8, 8), meta(4, 3, 2, 2)).graph
    assert [len(nodes) for nodes in match.find(graph, set())[0]] == [1]


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_the_first_choice_fits_every_card(card):
    found = region(meta(8, 64, 56, 56), meta(64, 64, 3, 3), "group norm", tf32=Tf32.CUDNN, padding=1)
    binaries = build(proposed(found, card)[0], found.problem.inputs, card.arch)
    assert len(binaries) == 5 and not any(binary.objection(card) for binary in binaries)


@pytest.mark.parametrize("stride", [2, 4])
def test_phases_without_taps_compile_and_give_the_bias(stride, device):
    settings = {"transposed": True, "stride": stride, "dilation": 2, "padding": 1}
    found = region(meta(2, 32, 16, 32, 32), meta(32, 64, 3, 3, 3), tf32=Tf32.CUDNN, **settings)
    assert build(proposed(found, HOPPER)[0], found.problem.inputs, HOPPER.arch)
    found = region(meta(1, 16, 4, 5, dtype=FP16), meta(16, 8, 3, 3, dtype=FP16), **settings)
    assert_accepted(found, proposed(found, card_for(device))[0], device)


@pytest.mark.gpu
@whole_card()
def test_past_2_to_the_31_elements():
    found = region(meta(33, 8, 1024, 1024, dtype=BF16), meta(64, 8, 3, 3, dtype=BF16), padding=1)
    inputs = draw(found.problem.inputs, "normal", torch.device("cuda"))
    (result,) = proposed(found, card_for("cuda"))[0].load()(*inputs)
    assert result.numel() > 2**31
    assert Trial(found.problem, [inputs[0][-1:], *inputs[1:]]).check(lambda *_: [result[-1:]], False).fault is None

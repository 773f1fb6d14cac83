"""The patch form of the convolution: values on a Hopper card if there is one, and otherwise emulated on the CPU."""

import random
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen.build import build
from burnish.codegen.conv import match
from burnish.codegen.conv.patch import space
from burnish.codegen.conv.patch.render import render
from burnish.core.device import Card
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32
from burnish.judge.checks import Trial
from burnish.judge.inputs import draw
from burnish.judge.tolerance import floor

from support import interpreter
from support.convolutions import EPILOGUES, assert_accepted, random_region, region
from support.graphs import HOPPER, meta
from support.whole_card import whole_card

TWO_SMS = replace(HOPPER, processors=2)  # so that each block takes several tiles


@pytest.fixture(autouse=True)
def _needs_hopper(request):
    if request.node.get_closest_marker("gpu") and Card.of(torch.device("cuda")).arch != 90:
        pytest.skip("needs a Hopper card")


def patch(found, arithmetic=None, choose=lambda options: options[0], card=TWO_SMS):
    fusion = match.of_region(found.nodes)
    arithmetic = arithmetic or space.arithmetics(fusion.geometry, found.problem.inputs[0].dtype, False)[0]
    layout = choose(space.layouts(fusion, arithmetic, choose(space.CREWS), card))
    return Candidate(str(layout), "kernel", render(fusion, layout, card))


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_what_follows_is_fused(epilogue, device):
    found = region(meta(3, 3, 9, 38), meta(6, 3, 3, 2), epilogue)
    assert_accepted(found, patch(found), device)


@pytest.mark.parametrize("seed", range(16))
def test_random_convolutions_in_random_layouts(seed, device):
    choose = random.Random(seed).choice
    found = random_region(choose, [(1, 3, 6), (1, 8, 18), (2, 9, 5), (1, 16, 4), (1, 2, 72), (3, 8, 24)])
    assert_accepted(found, patch(found, choose=choose), device)


def test_weights_that_do_not_fit_are_streamed(device):
    found = region(meta(3, 32, 9, 30, dtype=torch.bfloat16), meta(72, 32, 3, 5, dtype=torch.bfloat16), padding=1)
    candidate = patch(found, card=replace(TWO_SMS, shared_bytes=100_000))
    ring, stages = (int(re.search(rf" {name} = (\d+)", candidate.source)[1]) for name in ("RING", "STAGES"))
    assert ring < stages
    assert_accepted(found, candidate, device)


@pytest.mark.parametrize(
    ("x", "weight", "settings"),
    [
        (meta(1, 3, 3, 7, 30), meta(16, 3, 3, 7, 7), {}),
        (meta(1, 32, 2, 3, 6), meta(32, 24, 5, 5, 5), {"transposed": True, "stride": 2, "padding": 2}),
    ],
)
def test_a_long_sum_keeps_float32_s_accuracy_in_legs(x, weight, settings, device):
    found = region(x, weight, **settings)
    fusion, inputs = match.of_region(found.nodes), draw(found.problem.inputs, "positive", torch.device("cpu"))
    offered, exact = (
        space.promising(fusion, "tf32x3", TWO_SMS, 2),
        found.problem.load()(*(each.double() for each in inputs)),
    )

    def error(layout):
        (result,) = interpreter.run(Candidate(str(layout), "kernel", render(fusion, layout, TWO_SMS)), inputs, device)
        return (result - exact[0]).norm() / exact[0].norm()

    assert max(map(error, offered)) < floor(torch.float32) < error(replace(offered[0], leg_steps=0))


@pytest.mark.parametrize("hazard", ["none", "outliers", "a dim corner", "NaN", "a dim weight", "a dead channel"])
def test_float32_through_fp16_keeps_tf32_s_accuracy(hazard, device):
    """Each result is held to the bound that TF32's rounding has, whatever lies elsewhere in its image."""
    x, weight, bias = torch.randn(2, 16, 20, 40), torch.randn(16, 16, 3, 3) * 1e-6, torch.randn(16) * 1e-20
    x[0, 5, 3, 3] = x[1, 2, 11, 30] = 1e6 if hazard == "outliers" else 1
    x[0, :, :6, :6] *= 1e-12 if hazard == "a dim corner" else 1
    x[0, 3, 9, 9] = torch.nan if hazard == "NaN" else 1e-30
    weight[3] *= hazard != "a dead channel"
    if hazard == "a dim weight":
        weight[:2, 0], x[:, 1:, :5] = weight[:2, 0] * 1e-12, 0
    found = region(x.to("meta"), weight.to("meta"), tf32=Tf32.CUDNN)
    (result,) = interpreter.run(patch(found, "scaled"), [x, weight, bias], device)
    exact, bound = (F.conv2d(*(change(each.double()) for each in (x, weight, bias))) for change in (torch.clone, abs))
    assert torch.equal(result.isnan(), exact.isnan())
    assert ((result - exact).abs() <= bound * 2**-9)[~exact.isnan()].all()


@pytest.mark.parametrize("epilogue", ["batch norm", "softmax and pool"])
def test_it_compiles_without_spills(epilogue):
    found = region(meta(64, 64, 56, 56), meta(64, 64, 3, 3), epilogue, tf32=Tf32.CUDNN, padding=1)
    binaries = build(patch(found, "scaled", card=HOPPER), found.problem.inputs, HOPPER.arch)
    assert "convolution" in {each.name for each in binaries}
    assert not any(each.objection(HOPPER) for each in binaries)


@pytest.mark.gpu
@whole_card()
def test_past_2_to_the_31_elements():
    found = region(meta(33, 8, 1024, 1024, dtype=torch.bfloat16), meta(64, 8, 3, 3, dtype=torch.bfloat16), padding=1)
    inputs = draw(found.problem.inputs, "normal", torch.device("cuda"))
    (result,) = patch(found, card=HOPPER).load()(*inputs)
    assert result.numel() > 2**31
    assert Trial(found.problem, [inputs[0][-1:], *inputs[1:]]).check(lambda *_: [result[-1:]], False).fault is None

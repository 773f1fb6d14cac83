"""The attention template's form for Hopper: on the card if there is one, and in a model of its barriers and copies."""

import random
from dataclasses import replace

import pytest
import torch

from burnish.codegen.attention import propose
from burnish.codegen.build import build

from support import interpreter
from support.attention import attend, causal, distance, halves_of, lowest, operands, region_of, team_kernel, window
from support.attention_cases import CHANGES, GPU_OPS, MASKS, with_sides
from support.graphs import HOPPER

FP16, BF16 = torch.float16, torch.bfloat16
TAKEN = [case for case in CHANGES if case != "boolean-mask"]


def assert_accepted(region, device, **settings):
    found = interpreter.check(region.problem, team_kernel(region, device, **settings), device)
    assert found.fault is None, f"{region.problem.title}, {region.problem.inputs}, {settings}: {found.fault}"


def in_teams(region, card=HOPPER):
    return [each for each in propose.tilings(propose.describe(region.nodes), card) if each.teams]


@pytest.mark.parametrize("case", TAKEN)
def test_changes_of_scores_at_random_shapes(case, device):
    rng, (change, sides) = random.Random(case), CHANGES[case]
    group = 1 if any("qk" in side for side in sides) else rng.choice([1, 2, 3])
    queries, keys = rng.choice([(130, 130), (128, 256), (150, 203), (260, 192)])
    sizes = 2, group, 1, queries, keys, rng.choice([40, 64, 128])
    tensors = with_sides(operands(*sizes, dtype=rng.choice([FP16, BF16]), device=device), sides)
    settings = {"block_n": rng.choice([64, 128]), "turns": rng.random() < 0.7}
    assert_accepted(region_of(attend(change), *tensors), device, **settings)


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_a_wide_window_has_clear_blocks_between_two_edges(stages, device):
    tensors = operands(1, 2, 1, 200, 500, 64, dtype=BF16, device=device)
    assert_accepted(region_of(attend(window(260)), *tensors), device, stages=stages, processors=2)


def test_a_bias_is_staged_across_a_group_of_heads_and_in_float32(device):
    q, k, v = operands(2, 4, 2, 96, 136, 64, dtype=BF16, device=device)
    bias = torch.empty(1, 4, 96, 136, device=device)
    assert_accepted(region_of(attend(lambda scores, bias: scores + bias), q, k, v, bias), device)


def test_the_statistics_for_a_backward(device):
    forward, _ = halves_of(attend(causal), *operands(1, 2, 1, 100, 140, 64, dtype=BF16, device=device))
    assert_accepted(forward, device)


@pytest.mark.gpu
def test_a_fused_op_with_its_logsumexp():
    def function(q, k, v):
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[0]

    forward, _ = halves_of(function, *operands(2, 4, 4, 300, 300, 128, dtype=BF16, device="cuda"))
    assert_accepted(forward, "cuda", block_n=128)


@pytest.mark.parametrize("planted", ["nothing", "nan-key", "inf-value"])
@pytest.mark.parametrize("case", ["replaced", "added", "rows-see-nothing"])
def test_skipping_keeps_what_hidden_blocks_do_to_the_result(case, planted, device):
    def function(*tensors):
        return attend(lambda scores: MASKS[case][0](scores, None))(*tensors)

    q, k, v = (torch.randn(1, 2, 256, 64).bfloat16() for _ in range(3))
    if planted != "nothing":
        number, name = planted.split("-")
        {"key": k, "value": v}[name][0, 1, 250, 3] = float(number)
    region, expected = region_of(function, q, k, v), function(q, k, v)
    inputs = [each.float() for each in (q, k, v)]
    (result,) = interpreter.run(team_kernel(region, device), inputs, device, region.problem.inputs)
    torch.testing.assert_close(result.view(expected.shape), expected.float(), rtol=0.03, atol=0.03, equal_nan=True)


def test_a_tile_that_sees_nothing_still_takes_a_step(device):
    def change(scores):
        return scores.masked_fill(distance(scores) < 140, lowest(scores))

    assert_accepted(region_of(attend(change), *operands(1, 1, 1, 256, 256, 64, dtype=FP16, device=device)), device)


def test_hidden_blocks_are_really_skipped(device):
    """The kernel is edited to count each row's blocks instead."""
    q, k, v = (torch.randn(1, 1, 384, 64).bfloat16() for _ in range(3))
    region = region_of(attend(causal), q, k, v)
    kernel = team_kernel(region, device)
    source = kernel.source.replace("total * decay + tl.sum(weights, 1)", "total + 1")
    counting = replace(kernel, source=source.replace("scaled(sums, 1.0 / total)", "scaled(sums * 0 + 1, total)"))
    (counts,) = interpreter.run(counting, [each.float() for each in (q, k, v)], device, region.problem.inputs)
    assert counts.view(384, 64)[::128, 0].tolist() == [2, 4, 6]


@pytest.mark.parametrize(("case", "depth"), [("added-causal", 128), ("bias", 128), ("soft-cap", 64), ("alibi", 48)])
def test_the_first_guess_fits_the_card(case, depth):
    change, sides = CHANGES[case]
    region = region_of(attend(change), *with_sides(operands(4, 16, 16, 1024, 1024, depth, dtype=BF16), sides))
    first = next(each for each in propose.candidates(region.nodes, region.problem.tf32, HOPPER) if "teams" in each.name)
    assert not any(each.objection(HOPPER) for each in build(first, region.problem.inputs, HOPPER.arch))


def test_it_is_offered_only_where_it_can_run():
    def region(*sizes, dtype=BF16, case="causal"):
        change, sides = CHANGES[case]
        return region_of(attend(change), *with_sides(operands(8, 16, 16, *sizes, dtype=dtype), sides))

    fused = region_of(GPU_OPS["flash"], *operands(8, 16, 16, 512, 512, 64, dtype=BF16), torch.empty(0, device="meta"))
    assert in_teams(region(512, 512, 64)) and in_teams(fused)
    assert not in_teams(region(512, 512, 64), replace(HOPPER, arch=100))
    declined = [region(512, 512, 64, dtype=torch.float32), region(512, 512, 256), region(1, 512, 64)]
    assert not any(map(in_teams, [*declined, region(512, 512, 64, case="added-mask")]))
    with pytest.raises(AssertionError, match="teams need the plain softmax"):
        team_kernel(region(512, 512, 64), lazy=True)

"""The attention template's candidates, compiled for each card without one."""

import subprocess

import pytest
import torch

from burnish.codegen import triton_api
from burnish.codegen.attention import propose
from burnish.codegen.attention.space import tilings, trials
from burnish.codegen.attention.spec import describe
from burnish.codegen.build import build
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

from support.attention import added_causal, alibi, attend, causal, halves_of, operands, region_of, soft_cap, window
from support.graphs import CARDS, HOPPER, meta

FP32, BF16 = torch.float32, torch.bfloat16


def region(change, *sides, sizes=(2, 16, 4, 2048, 2048, 128), dtype=BF16):
    return region_of(attend(change), *operands(*sizes, dtype=dtype), *sides)


REGIONS = {
    "soft-cap": lambda: region(lambda scores: added_causal(soft_cap(scores))),
    "alibi": lambda: region(lambda scores: causal(alibi(scores)), sizes=(2, 16, 16, 1000, 1000, 72)),
    "mask": lambda: region(torch.add, meta(2, 1, 2048, 2048, dtype=BF16)),
    "odd-bias": lambda: region(
        torch.add, meta(1001, 1001, 8, dtype=BF16).permute(2, 0, 1), sizes=(4, 8, 8, 1001, 1001, 64)
    ),
    "float32": lambda: region(lambda scores: scores, sizes=(8, 12, 12, 384, 384, 64), dtype=FP32),
    "decoding": lambda: region(lambda scores: scores, sizes=(2, 16, 4, 1, 9000, 128)),
    "past-2^31": lambda: region(window(64), sizes=(2**12, 17, 17, 512, 512, 64)),
}


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
@pytest.mark.parametrize("case", ["soft-cap", "float32", "decoding"])
def test_the_first_candidate_fits_every_card(case, card):
    found = REGIONS[case]()
    candidates = propose.candidates(found.nodes, Tf32.NONE, card)
    in_teams = sum("teams" in each.name for each in candidates)
    assert 4 <= len(candidates) - in_teams <= 8 and in_teams <= 3 * (card is HOPPER)
    for binary in build(candidates[0], found.problem.inputs, card.arch):
        assert binary.objection(card) is None
        assert binary.registers > 8  # a kernel that exceeds sm_100's tensor memory compiles to a trap


def disassembled(kernel, folder):
    (cubin := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    return subprocess.run([triton_api.cuobjdump(), "-sass", cubin], capture_output=True, text=True, check=True).stdout


def compiled(candidate, found):
    with triton_api.compiling_only(90) as kernels:
        candidate.load()(*(spec.empty("meta") for spec in found.problem.inputs))
    return kernels


@pytest.mark.parametrize("case", ["soft-cap", "alibi", "mask", "odd-bias", "past-2^31"])
def test_hopper_gets_tma_and_wgmma_that_is_not_serialized(case, tmp_path):
    found = REGIONS[case]()
    candidate = propose.candidates(found.nodes, Tf32.NONE, HOPPER)[0]
    sass = disassembled(compiled(candidate, found)[-1], tmp_path)
    assert ("skip" in candidate.name) == (case != "odd-bias") and "UTMALDG" in sass
    assert not any(binary.objection(HOPPER) for binary in build(candidate, found.problem.inputs, 90))
    assert sass.count("HGMMA") > 2 * sass.count("WARPGROUP.DEPBAR") > 0


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("depth", [1, 40, 256, 1000])
def test_every_head_size_has_candidates_on_every_card(depth, dtype):
    for queries in (1, 2000):
        attention = describe(region(causal, sizes=(2, 4, 4, queries, 2000, max(depth, 2), depth), dtype=dtype).nodes)
        least = 3 if dtype is FP32 and depth >= 256 else 4  # few shapes fit such heads
        assert all(least <= sum(not each.teams for each in tilings(attention, card)) <= 8 for card in CARDS)


def test_decoding_packs_a_group_into_one_tile_and_splits_the_keys():
    attention = describe(REGIONS["decoding"]().nodes)
    assert (attention.heads, attention.rows) == (8, 4)
    assert all(each.tiles(attention) == 8 and each.splits >= 8 for each in tilings(attention, HOPPER))


def test_a_window_is_skipped_under_split_keys_and_a_padded_cache_is_not():
    sizes = 2, 16, 4, 1, 9000, 128
    windowed, padded = (
        region(window(1024), sizes=sizes),
        region(torch.add, meta(2, 1, 1, 9000, dtype=BF16), sizes=sizes),
    )
    best, other = (tilings(describe(each.nodes), HOPPER)[0] for each in (windowed, padded))
    assert best.splits > 1 and best.skip and other.splits > 1 and not other.skip


def test_the_polynomial_spares_a_quarter_of_the_exponentials_and_the_estimate_a_loops_maximum(tmp_path):
    attention = describe((found := REGIONS["soft-cap"]()).nodes)
    settings = trials(best := tilings(attention, HOPPER)[0], attention)
    kernels = [
        Candidate("", "kernel", propose.render(attention, each, HOPPER))
        for each in (best, settings["polynomial"], settings["estimate"])
    ]
    plain, polynomial, estimate = (disassembled(compiled(each, found)[-1], tmp_path) for each in kernels)
    assert polynomial.count("MUFU.EX2") < 0.8 * plain.count("MUFU.EX2")
    assert estimate.count("FMNMX") < 0.8 * plain.count("FMNMX")
    assert not any(binary.objection(HOPPER) for each in kernels for binary in build(each, found.problem.inputs, 90))


def backward(change, *sides, sizes=(2, 16, 4, 2048, 2048, 128), dtype=BF16):
    return halves_of(attend(change), *operands(*sizes, dtype=dtype), *sides)[1]


BACKWARDS = {
    "soft-cap": lambda: backward(lambda scores: added_causal(soft_cap(scores))),
    "odd-bias": lambda: backward(torch.add, meta(1, 8, 1001, 1001, dtype=BF16), sizes=(4, 8, 8, 1001, 1001, 64)),
    "padding": lambda: backward(
        lambda s, unseen: s.masked_fill(unseen, -1e9), meta(2, 1, 2048, 2048, dtype=torch.bool)
    ),
    "float32": lambda: backward(causal, sizes=(8, 12, 12, 1024, 1024, 64), dtype=FP32),
    "past-2^31": lambda: backward(window(64), sizes=(2**12, 17, 17, 512, 512, 64)),
}


@pytest.mark.parametrize("case", BACKWARDS)
def test_the_backward_on_hopper_gets_tma_and_wgmma_that_is_not_serialized(case, tmp_path):
    found = BACKWARDS[case]()
    candidate = propose.candidates(found.nodes, Tf32.NONE, HOPPER)[0]
    for kernel in compiled(candidate, found)[-2:]:
        sass = disassembled(kernel, tmp_path)
        assert "UTMALDG" in sass and sass.count("HGMMA") > 2 * sass.count("WARPGROUP.DEPBAR") > 0
    assert [
        binary.objection(HOPPER) for binary in build(candidate, found.problem.inputs, 90) if binary.objection(HOPPER)
    ] == []


@pytest.mark.parametrize("card", [each for each in CARDS if each is not HOPPER], ids=lambda card: card.name)
def test_a_candidate_for_the_backward_fits_every_card(card):
    found = BACKWARDS["soft-cap"]()
    for binary in build(propose.candidates(found.nodes, Tf32.NONE, card)[0], found.problem.inputs, card.arch):
        assert binary.objection(card) is None and binary.registers > 8


@pytest.mark.parametrize(("depth", "dtype"), [(2, BF16), (80, BF16), (256, BF16), (40, FP32), (128, FP32)], ids=str)
def test_every_head_size_has_candidates_for_the_backward_on_every_card(depth, dtype):
    described = propose.describe(backward(causal, sizes=(2, 4, 4, 2000, 2000, depth), dtype=dtype).nodes)
    assert all(1 <= len(propose.tilings(described, card)) <= 6 for card in CARDS)


def test_tf32_needs_permission():
    nodes = REGIONS["float32"]().nodes
    assert {each.arithmetic for each in tilings(describe(nodes), HOPPER)} == {"tf32x3", "bf16x6"}
    assert all("tf32" in each.name.split() for each in propose.candidates(nodes, Tf32.PRODUCTS, HOPPER))

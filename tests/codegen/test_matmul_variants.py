"""Ping-pong and tiles in thirds: their source in a model of the card, their binaries, and their values on a card."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen import triton_api
from burnish.codegen.binaries import usage_of
from burnish.codegen.matmul import propose
from burnish.codegen.matmul.render import render
from burnish.codegen.matmul.space import variants
from burnish.codegen.matmul.spec import describe
from burnish.codegen.matmul.tiling import Tiling
from burnish.core.precision import Tf32

from support import gluon_on_cpu
from support.graphs import CARDS, HOPPER, kernel, matmul_region, meta
from support.matmul import assert_accepted, require

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
FP16, BF16 = torch.float16, torch.bfloat16

COOPERATIVE = Tiling("persistent", 64, 64, 64, 4, 3, tma=True)
needs_thirds = pytest.mark.skipif(not triton_api.can_widen_buffers(), reason="tiles in thirds need Triton 3.6")
PINGPONG = replace(COOPERATIVE, pingpong=True)


def gated(x, gate, up):
    return F.linear(x, gate).sigmoid() * F.linear(x, up)


def biased(x, weight, bias):
    return F.linear(x, weight, bias).relu()


def assert_modelled_right(function, tensors, tiling, programs, seeds, edit=("", ""), rows=None):
    matmul = describe(matmul_region(function, *tensors).nodes, False)
    source = render(matmul.with_varying_rows() if rows else matmul, tiling, replace(HOPPER, processors=programs))
    tensors = [tensors[0][:rows], *tensors[1:]]
    expected = function(*(each.float() for each in tensors)).to(tensors[0].dtype)
    for seed in seeds:
        torch.testing.assert_close(gluon_on_cpu.run(source.replace(*edit), *tensors, seed=seed)[0], expected)


def halves(*shapes):
    """Whose float32 sums are exact in any order."""
    return [torch.randint(-8, 9, shape).to(FP16) / 8 for shape in shapes]


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 7])
@pytest.mark.parametrize(("jobs", "programs"), [(1, 1), (3, 2), (7, 1)])
def test_two_consumers_take_turns_in_any_interleaving(jobs, programs, steps):
    """K is shorter than the ring, as long, and laps it. A consumer has no job, one fewer than the other, or as many."""
    assert_modelled_right(F.linear, halves((64 * jobs - 9, 64 * steps), (56, 64 * steps)), PINGPONG, programs, range(6))


@pytest.mark.parametrize(
    "edit",
    [
        ("mbarrier.wait(my_turn, turn)", "pass"),
        ("turn ^= 1", "pass"),
        ("phase ^ (ahead // STAGES & 1)", "phase"),
        ("free.index(before(stage)), pred=step > 0", "free.index(stage), pred=step < SEGMENT - BLOCK_K"),
        ("tma.store_wait(1)", "pass"),
    ],
    ids=lambda edit: edit[0],
)
def test_the_model_sees_a_broken_protocol(edit):
    with pytest.raises(AssertionError):
        assert_modelled_right(F.linear, halves((448, 256), (64, 256)), PINGPONG, 1, range(20), edit)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("function", [F.linear, gated], ids=["one", "two"])
def test_every_variant_puts_each_column_in_its_place(function, transposed):
    x, *weights = halves((200, 72), *[(264, 72)] * (2 if function is gated else 1))
    tensors = [x, *(each.T.contiguous().T if transposed else each for each in weights)]
    found = variants(describe(matmul_region(function, *tensors).nodes, False), HOPPER)
    assert found
    for tiling in (COOPERATIVE, *found):
        assert_modelled_right(function, tensors, tiling, 2, [0], rows=131)


@pytest.mark.parametrize(
    ("function", "tiling"),
    [
        pytest.param(gated, Tiling("persistent", 128, 96, 64, 4, 5), marks=needs_thirds),
        (biased, Tiling("persistent", 128, 128, 64, 4, 6)),
    ],
    ids=["gated", "biased"],
)
def test_pingpong_neither_spills_nor_waits_for_each_wgmma(function, tiling):
    last = meta(4864, 896, dtype=BF16) if function is gated else meta(4864, dtype=BF16)
    tensors = meta(8192, 896, dtype=BF16), meta(4864, 896, dtype=BF16), last
    region = matmul_region(function, *tensors)
    with triton_api.compiling_only(90) as compiled:
        kernel(region, replace(tiling, tma=True, pingpong=True)).load()(
            *(each.empty("meta") for each in region.problem.inputs)
        )
    (binary,) = compiled
    assert usage_of(binary.asm["cubin"])[0].stack_bytes == 0 and binary.metadata.shared <= HOPPER.shared_bytes
    assert binary.asm["sass"].count("WARPGROUP.DEPBAR") == 4  # each consumer's loop has one wait, and one follows it


def test_only_hopper_and_half_precision_have_variants():
    half, single = (
        matmul_region(F.linear, meta(512, 64, dtype=each), meta(512, 64, dtype=each)) for each in (BF16, torch.float32)
    )
    assert [card.arch for card in CARDS if variants(describe(half.nodes, False), card)] == [90]
    assert not variants(describe(single.nodes, False), HOPPER)


@needs_thirds
def test_the_shortlist_gains_variants_and_keeps_the_measured_winners(monkeypatch):
    monkeypatch.setattr(propose, "render", lambda *_: "")
    region_of, names = runpy.run_path(str(BENCHMARKS / "matmul.py"))["region_of"], {}
    for row in map(json.loads, (BENCHMARKS / "results" / "matmul.jsonl").read_text().splitlines()):
        case = row["group"], row["m"], row["n"], row["k"]
        names[case] = [each.name for each in propose.candidates(region_of(*case).nodes, Tf32.NONE, HOPPER)]
        assert row["kernel"] in names[case]
    assert "persistent 64x96x64 w4 s6 tma" in names["bf16", 128, 6144, 4096]  # 128 tiles, for 132 SMs
    assert "persistent 128x192x64 w8 s5 tma" in names["bf16", 512, 6144, 4096]
    assert any("pingpong" in name for name in names["swiglu", 8192, 4864, 896])


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "transposed"), [(gated, False), (biased, False), (biased, True)])
def test_values_of_every_variant(function, transposed):
    weight = meta(456, 3080, dtype=BF16).T if transposed else meta(3080, 456, dtype=BF16)
    last = torch.empty_like(weight) if function is gated else meta(3080, dtype=BF16)
    region = matmul_region(function, meta(3000, 456, dtype=BF16), weight, last)
    for tiling in variants(describe(region.nodes, False), require(PINGPONG, "cuda")):
        assert_accepted(region, tiling, "cuda")

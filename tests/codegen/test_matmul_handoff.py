"""Tiles that other warps finish: the source in a model of the card, the binaries, and the values on a card."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen import triton_api
from burnish.codegen.binaries import usage_of
from burnish.codegen.build import build, call_on_meta
from burnish.codegen.matmul.render import render
from burnish.codegen.matmul.space import handoffs
from burnish.codegen.matmul.spec import describe
from burnish.codegen.matmul.tiling import Tiling
from burnish.core.nouns import Candidate

from support import gluon_on_cpu
from support.graphs import CARDS, HOPPER, kernel, matmul_region, meta
from support.matmul import assert_accepted, require
from support.whole_card import whole_card

BF16 = torch.bfloat16
HANDOFF = Tiling("persistent", 128, 128, 64, 8, 3, tma=True, handoff=True)


def scaled(x, weight, bias, other):
    y = F.linear(x, weight, bias)
    return y * other, y - 1


def gelu_backward(grad, weight, bias, saved):
    wide = saved.float()
    slope = 0.5 * (1 + torch.erf(0.7071068 * wide)) + 0.3989423 * wide * torch.exp(-0.5 * wide * wide)
    return (F.linear(grad, weight) * slope).to(BF16)


def with_three_loads(x, weight, bias, other):
    return F.linear(x, weight) * other + other.flip(0) - other.flip(1)


def activated(x, weight, bias, other):
    return F.gelu(F.linear(x, weight, bias))


def region_of(function, m, n, k, transposed=(False, False), dtype=BF16):
    x, weight = (
        meta(k, rows, dtype=dtype).T if flip else meta(rows, k, dtype=dtype)
        for rows, flip in zip((m, n), transposed, strict=True)
    )
    return matmul_region(function, x, weight, meta(n, dtype=dtype), meta(m, n, dtype=dtype))


def assert_modelled_right(region, tiling, programs, seeds, edit=("", ""), rows=None):
    """On values whose sums are exact in bf16."""
    matmul = describe(region.nodes, False)
    source = render(matmul.with_varying_rows() if rows else matmul, tiling, replace(HOPPER, processors=programs))
    assert edit[0] in source
    inputs = [spec.holding(torch.randint(-1, 2, spec.shape).to(spec.dtype)) for spec in region.problem.inputs]
    expected = [each[:rows] for each in region.problem.load()(*inputs)]
    inputs = [each[:rows] if each.shape[:1] == (matmul.m,) else each for each in inputs]
    for seed in seeds:
        torch.testing.assert_close(gluon_on_cpu.run(source.replace(*edit), *inputs, seed=seed), expected)


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(("jobs", "programs"), [(1, 1), (3, 2), (5, 1)])
def test_each_tile_is_finished_in_any_interleaving(jobs, programs, steps):
    assert_modelled_right(region_of(scaled, 128 * jobs - 9, 120, 64 * steps), HANDOFF, programs, range(4))


@pytest.mark.parametrize("wait", ["mbarrier.wait(taken, turn)", "mbarrier.wait(given, turn)"])
def test_the_model_sees_a_missing_wait(wait):
    with pytest.raises(AssertionError, match=r"not close|deadlock"):
        assert_modelled_right(region_of(scaled, 512, 128, 64), HANDOFF, 1, range(20), (wait, "pass"))


@pytest.mark.parametrize(("function", "transposed"), [(scaled, (False, False)), (with_three_loads, (False, True))])
def test_every_tile_puts_each_element_in_its_place_at_fewer_rows(function, transposed):
    region = region_of(function, 600, 264, 72, transposed)
    found = handoffs(describe(region.nodes, False), replace(HOPPER, processors=2))
    assert len(found) >= 2
    for tiling in found:
        assert_modelled_right(region, tiling, 2, [0], rows=331)


def test_a_batch_with_broadcast_operands_and_results_of_other_dtypes():
    def mixed(a, b, by_row, by_batch, scalar):
        y = (a @ b) * by_row + by_batch
        return y.float() * scalar, y > 0

    shapes = (3, 130, 72), (3, 72, 136), (130, 1), (3, 1, 1), ()
    region = matmul_region(
        mixed, *(meta(*shape, dtype=BF16) if shape else torch.empty((), device="meta") for shape in shapes)
    )
    assert len(region.outputs) == 2 and not build(kernel(region, HANDOFF), region.problem.inputs, 90)[0].objection(
        HOPPER
    )
    assert_modelled_right(region, HANDOFF, 2, [0])


def test_none_spills_and_memory_moves_16_bytes_a_thread():
    region = region_of(gelu_backward, 12608, 3072, 768)
    for tiling in handoffs(describe(region.nodes, False), HOPPER):
        with triton_api.compiling_only(90) as compiled:
            call_on_meta(kernel(region, tiling), region.problem.inputs)
        (binary,) = compiled
        assert usage_of(binary.asm["cubin"])[0].stack_bytes == 0 and binary.metadata.shared <= HOPPER.shared_bytes
        assert set(re.findall(r"\b(?:LDG|STG)\S*", binary.asm["sass"])) == {"LDG.E.128", "STG.E.128"}


@pytest.mark.parametrize(
    ("function", "m", "dtype", "archs"),
    [
        (scaled, 4096, BF16, [90]),
        (activated, 4096, BF16, [90]),
        (lambda x, weight, bias, _: F.linear(x, weight, bias).relu(), 4096, BF16, []),
        (scaled, 512, BF16, []),
        (scaled, 4096, torch.float16, []),
    ],
    ids=["moves much", "computes much", "short", "one tile an SM", "fp16"],
)
def test_where_it_is_tried(function, m, dtype, archs):
    matmul = describe(region_of(function, m, 2048, 64, dtype=dtype).nodes, False)
    assert [card.arch for card in CARDS if handoffs(matmul, card)] == archs


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "transposed"),
    [
        (scaled, (True, True)),
        (gelu_backward, (False, True)),
        (activated, (False, False)),
        (with_three_loads, (True, False)),
    ],
)
def test_values_of_every_tile(function, transposed):
    region = region_of(function, 3000, 3080, 456, transposed)
    for tiling in handoffs(describe(region.nodes, False), require(HANDOFF, "cuda")):
        assert_accepted(region, tiling, "cuda")


@whole_card()
def assert_last_rows_equal(problem, candidate, rows):
    x, weight, *others = (spec.empty("cuda").random_(-1, 2) for spec in problem.inputs)
    (found,) = candidate.load()(x[:rows], weight, *(each[:rows] for each in others))
    last = slice(rows - 1500, rows)
    assert torch.equal(found[last], problem.load()(x[last], weight, *(each[last] for each in others))[0])


@pytest.mark.parametrize(("most", "rows"), [(3000, 1777), (1 << 20, 1 << 20)], ids=["fewer", "past_two_to_the_31"])
def test_rows_that_vary(most, rows, device):
    region = region_of(with_three_loads, most, 2056, 64)
    matmul = describe(region.nodes, False).with_varying_rows()
    candidate = Candidate("", "kernel", render(matmul, HANDOFF, HOPPER))
    assert not build(candidate, region.problem.inputs, 90)[0].objection(HOPPER)
    if device == "cuda":
        require(HANDOFF, device)
        assert_last_rows_equal(region.problem, candidate, rows)

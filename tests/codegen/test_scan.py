"""The scan template: what it matches, and its values on the card if there is one and in Triton's interpreter."""

import random

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen import triton_api
from burnish.codegen.build import build
from burnish.codegen.scan.propose import TEMPLATE, render
from burnish.codegen.scan.spec import describe
from burnish.codegen.scan.tiling import Tiling, tilings
from burnish.compiler.regions import Region
from burnish.core.device import Card
from burnish.core.precision import Tf32

from support import interpreter
from support.graphs import CARDS, HOPPER, meta, trace
from support.whole_card import whole_card

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

WALK = Tiling("walk", 4, 32, 1, stages=2)
CHAIN = Tiling("chain", 4, 32, 1)
TWO_PASS = Tiling("two-pass", 4, 16, 1, stages=2, segments=3)


def regions(function, *tensors):
    places = TEMPLATE.find(trace(function, *tensors).graph, set())
    return [Region(tuple(choices[0]), Tf32.NONE) for choices in places]


def whole_region(function, *tensors):
    """The one region, which must hold every op of the function."""
    (region,) = regions(function, *tensors)
    assert list(region.nodes) == [node for node in region.nodes[0].graph.nodes if node.op == "call_function"]
    return region


def assert_accepted(region, tiling, device):
    found = interpreter.check(region.problem, render(describe(region.nodes), tiling), device)
    assert found.fault is None, f"{region.problem.source}{region.problem.inputs}, {tiling}: {found.fault}"


def reversed_sum(x, dim=1):
    return x.flip(dim).cumsum(dim).flip(dim)


def exclusive_sum(x):
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1)


def several_outputs(x, gain):
    scaled = x * gain
    running = scaled.cumsum(1)
    return running, (running - scaled).flip(1) * x.sigmoid(), running > 0


CASES = {
    "reversed": (reversed_sum, [(5, 100)]),
    "reversed-strided": (reversed_sum, [(2, 70, 3)]),
    "exclusive": (exclusive_sum, [(5, 96)]),
    "exclusive-product": (lambda x: F.pad(1 + x.tanh() / 8, (1, -1), value=1.0).cumprod(1), [(3, 70)]),
    "several-outputs": (several_outputs, [(3, 70, 2), (70, 1)]),
    "counts": (lambda x: (x > 0).cumsum(0, dtype=torch.int32) - 1, [(70, 5)]),
    "maximum": (lambda x: x.cummax(1).values, [(4, 66)]),
    "reversed-minimum": (lambda x: (-x).flip(1).cummin(1).values, [(4, 66)]),
    "log-sum": (lambda x: x.logcumsumexp(0), [(66, 4)]),
}


@pytest.mark.parametrize("case", CASES)
def test_values(case, device):
    function, shapes = CASES[case]
    region = whole_region(function, *(torch.empty(shape, device=device) for shape in shapes))
    for tiling in [CHAIN] if case in ("maximum", "log-sum") else [WALK] if "min" in case else [WALK, CHAIN, TWO_PASS]:
        assert_accepted(region, tiling, device)


@pytest.mark.parametrize("tiling", [Tiling("chain", 2, 4, 1), Tiling("two-pass", 2, 4, 1, segments=35)], ids=str)
def test_totals_cross_groups_of_tiles(tiling, device):
    x = torch.randint(-9, 10, (2, 4 * 70)).float()
    assert tiling.tiles(scan := describe(whole_region(reversed_sum, x).nodes)) > 2 * tiling.window
    assert torch.equal(*interpreter.run(render(scan, tiling), [x], device), reversed_sum(x))


@pytest.mark.parametrize("op", [torch.cummax, torch.cummin, torch.logcumsumexp, torch.cumprod])
def test_special_values(op, device):
    def function(x):
        return op(x, 1)[0] if op in (torch.cummax, torch.cummin) else op(x, 1)

    inf, nan = torch.inf, torch.nan
    x = torch.tensor([[-inf, -inf, 1, 2, 3, 4], [1, inf, inf, 2, 3, 0], [1, 2, nan, 3, inf, 4]])
    candidate = render(describe(whole_region(function, x).nodes), Tiling("walk", 4, 4, 1))
    torch.testing.assert_close(*interpreter.run(candidate, [x], device), function(x), equal_nan=True)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_strides_and_shifts_with_a_proposed_tiling(seed, device):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 3, 7]) for _ in range(draw.randint(1, 4))]
    dim = draw.randrange(len(shape))
    shape[dim] = draw.choice([17, 64, 300, 20000 // torch.Size(shape).numel() + 17])
    order = draw.sample(range(len(shape)), len(shape))
    storage = torch.empty([shape[each] + 2 for each in order], dtype=draw.choice([FP32, FP16, BF16]), device=device)
    x = storage.permute([order.index(each) for each in range(len(shape))])[tuple(slice(1, -1) for _ in shape)]
    x = draw.choice([x, x.clone(), x.contiguous()])
    side = x.new_empty([1 if each == dim else draw.choice([1, size]) for each, size in enumerate(shape)])
    pads = [0, 0] * (len(shape) - 1 - dim)
    steps = [
        lambda t, side: t.flip(dim),
        lambda t, side: F.pad(t, [*pads, 2, -1], value=0.3),
        lambda t, side: F.pad(t.narrow(dim, 1, t.shape[dim] - 3), [*pads, 0, 40]),
        lambda t, side: torch.cat([t, torch.ones_like(t.narrow(dim, 0, 2))], dim),
        lambda t, side: t * side,
    ]
    chosen = [*draw.sample(steps, draw.randint(0, 3)), lambda t, side: t.cumsum(dim)]
    chosen += draw.sample(steps, draw.randint(0, 3))

    def function(x, side):
        for step in chosen:
            x = step(x, side)
        return x

    region = whole_region(function, x, side)
    assert_accepted(region, draw.choice(tilings(describe(region.nodes), HOPPER)), device)


def test_integers_are_summed_in_64_bits(device):
    x = torch.full((2, 100), 2.0**30)
    region = whole_region(lambda x: x.int().cumsum(1), x)
    for tiling in (WALK, TWO_PASS):
        assert torch.equal(*interpreter.run(render(describe(region.nodes), tiling), [x], device), x.long().cumsum(1))
    long_row = describe(whole_region(lambda x: x.int().cumsum(0), meta(1 << 24)).nodes)
    assert {tiling.form for tiling in tilings(long_row, HOPPER)} == {"two-pass"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.flip(0).cumsum(1)[:, ::2].exp(),
        lambda x: x.cumsum(1)[:, 1:],
        lambda x: ((y := x.exp()).cumsum(1), y),
        lambda x: (y := x.cumsum(1)) / y.sum(1, keepdim=True),
        lambda x: (y := x.cumsum(1)) + y.flip(1),
        lambda x: torch.cat([x.cumsum(1), x], 1),
    ],
)
def test_what_stays_outside(function):
    (region,) = regions(function, meta(8, 8))
    assert [node.target for node in region.nodes] == [torch.ops.aten.cumsum.default]


@pytest.mark.parametrize(
    "function", [lambda x: x.cummax(1), lambda x: x.double().cumsum(1), lambda x: x.cumsum(1, dtype=FP16)]
)
def test_scans_that_are_left_to_inductor(function):
    assert regions(function, meta(8, 8)) == []


@pytest.mark.parametrize("shape", [(8, 2048), (65536, 512)])
def test_nothing_is_proposed_for_small_or_short_plain_scans(shape):
    assert TEMPLATE.propose(whole_region(lambda x: x.cumsum(1), meta(*shape)).nodes, Tf32.NONE, HOPPER) == []


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_compiles_and_fits(card):
    region = whole_region(reversed_sum, meta(2, 1 << 22))
    proposed = TEMPLATE.propose(region.nodes, Tf32.NONE, card)
    for candidate in proposed[0], proposed[2]:
        assert not any(binary.objection(card) for binary in build(candidate, region.problem.inputs, card.arch))


def test_a_reversed_scan_past_two_billion_elements_moves_vectors():
    region = whole_region(reversed_sum, meta(1 << 17, 1 << 15))
    with triton_api.compiling_only(90) as kernels:
        TEMPLATE.propose(region.nodes, Tf32.NONE, HOPPER)[0].load()(meta(1 << 17, 1 << 15))
    assert "cp.async.cg" in kernels[0].asm["ptx"]
    assert "st.global.v4" in kernels[0].asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 2**29 + 4096), (2**16 + 1, 2**15), (1, 2**16 + 1, 2**15)], ids=str)
@whole_card()
def test_past_two_billion_elements(shape):
    """No graph holds a single row that long: to trace `cumsum`, PyTorch sizes a tensor of its length squared."""
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB of free GPU memory")
    x = torch.zeros(shape, dtype=FP16, device="cuda")
    x[:, 5] = x[:, -3] = 1
    region = whole_region(lambda x: x.cumsum(1), x)
    for candidate in TEMPLATE.propose(region.nodes, Tf32.NONE, Card.of(x.device)):
        (result,) = candidate.load()(x)
        for count, part in enumerate([result[:, :5], result[:, 5:-3], result[:, -3:]]):
            assert (part == count).all(), candidate.name


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1 << 26), (3, 1 << 18, 40)], ids=str)
def test_programs_that_share_a_row_repeat_bit_for_bit(shape):
    x = torch.randn(shape, device="cuda")
    region = whole_region(reversed_sum, x)
    for candidate in TEMPLATE.propose(region.nodes, Tf32.NONE, Card.of(x.device)):
        assert interpreter.check(region.problem, candidate, "cuda").fault is None, candidate.name
        forward = candidate.load()
        assert all(torch.equal(*forward(x), *forward(x)) for _ in range(10)), candidate.name

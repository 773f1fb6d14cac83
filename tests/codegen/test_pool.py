"""The pooling template: what it matches, and its values on the card if there is one and in Triton's interpreter."""

import random

import pytest
import torch
import torch._inductor.lowering  # the decomposition of max pooling uses it without importing it
import torch.nn.functional as F

from burnish.codegen import triton_api
from burnish.codegen.build import build
from burnish.codegen.pool.propose import TEMPLATE, render
from burnish.codegen.pool.spec import describe
from burnish.codegen.pool.tiling import Tiling, tilings
from burnish.codegen.pool.window import Pooling
from burnish.compiler.regions import Region
from burnish.core.device import Card
from burnish.core.precision import Tf32

from support import interpreter
from support.graphs import CARDS, HOPPER, meta, trace
from support.whole_card import whole_card

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

ALWAYS_FULL = Card("no SMs", 90, 0, 232448, 50 << 20)  # so that small tensors get the blocks that large ones do


def regions(function, *tensors):
    places = TEMPLATE.find(trace(function, *tensors).graph, set())
    return [Region(tuple(choices[0]), Tf32.NONE) for choices in places]


def assert_accepted(region, tiling, device):
    found = interpreter.check(region.problem, render(describe(region.nodes), tiling), device)
    assert found.fault is None, f"{region.problem.source}{region.problem.inputs}, {tiling}: {found.fault}"


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: F.max_pool1d(x[0], 3, 2, 1, 2), ("max", (1, 3), (1, 2), (0, 1), (1, 2), False)),
        (lambda x: F.max_pool2d(x, 6), ("max", (6, 6), (6, 6), (0, 0), (1, 1), True)),
        (lambda x: F.avg_pool2d(x, 5, ceil_mode=True), ("average", (5, 5), (5, 5), (0, 0), (1, 1), False)),
        (lambda x: F.adaptive_avg_pool3d(x, 2), ("average", (4, 6, 6), (4, 6, 6), (0, 0, 0), (1, 1, 1), True)),
        (lambda x: F.adaptive_avg_pool2d(x, 5), None),
    ],
)
def test_recognition(function, expected):
    found = next(filter(None, map(Pooling.of, trace(function, meta(2, 8, 12, 12)).graph.nodes)), None)
    fields = ("kind", "window", "stride", "padding", "dilation", "is_uniform")
    assert (found and tuple(getattr(found, name) for name in fields)) == expected


def stem(x, scale, shift):
    return F.max_pool2d((x * scale + shift).relu(), 3, 2, 1)


def several_outputs(x, gain):
    pooled = F.avg_pool1d(x.exp() * gain, 3, 1, 1, count_include_pad=False)
    return pooled, pooled.tanh() - x, pooled > 1


CASES = {
    "stem": (stem, [(2, 3, 4, 16), (3, 1, 1), (3, 1, 1)]),
    "several-outputs": (several_outputs, [(2, 5, 28), (28,)]),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, (2, 3)) * 2, [(2, 2, 10, 36)]),
    "one-output": (lambda x, gain: F.avg_pool2d(x * gain, (3, 8), 6) + gain, [(1, 1, 3, 8), ()]),
    "volume": (lambda x: F.avg_pool3d(x, (2, 3, 5), 2, 1, ceil_mode=True), [(1, 2, 2, 4, 12)]),
}


@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["contiguous", "channels-last"])
@pytest.mark.parametrize("case", CASES)
def test_values_with_every_proposed_tiling(case, layout, device):
    function, shapes = CASES[case]
    x, *others = (torch.empty(shape, device=device) for shape in shapes)
    (region,) = regions(function, layout(x), *others)
    assert all(node.op == "placeholder" for node in region.inputs)
    for tiling in tilings(describe(region.nodes), ALWAYS_FULL):
        assert_accepted(region, tiling, device)


@pytest.mark.parametrize("seed", range(20))
def test_random_windows_shapes_and_strides(seed, device):
    draw = random.Random(seed)
    rank = draw.randint(1, 3)
    window = [draw.randint(1, (9, 5, 3)[rank - 1]) for _ in range(rank - 1)] + [draw.randint(2, (12, 6, 4)[rank - 1])]
    settings = {"stride": [draw.randint(1, 4) for _ in window], "padding": [draw.randint(0, k // 2) for k in window]}
    settings["ceil_mode"] = draw.random() < 0.5
    if (kind := draw.choice(["max", "avg"])) == "max":
        settings["dilation"] = [draw.randint(1, 2) for _ in window]
    else:
        settings["count_include_pad"] = draw.random() < 0.5
        settings |= {"divisor_override": 7} if rank > 1 and draw.random() < 0.2 else {}
    sizes = [2 * k + draw.randint(0, 3) for k in window[:-1]] + [draw.choice([24, 25, 26, 40])]
    dtype = FP32 if (kind, rank) == ("avg", 3) else draw.choice([FP32, FP16, BF16])  # the CPU has no others for it
    x = torch.empty(draw.randint(1, 2), draw.choice([1, 3, 4]), *sizes, dtype=dtype, device=device)
    x = draw.choice([x, x, channels_last(x), F.pad(x, (3, 1))[..., 3:-1], x.mT.contiguous().mT])
    side = x.new_empty([draw.choice([1, size]) for size in x.shape])
    before = draw.choice([lambda x, side: x, lambda x, side: x - side])
    after = draw.choice([lambda x: x, F.silu])

    def function(x, side):
        return after(getattr(F, f"{kind}_pool{rank}d")(before(x, side), window, **settings))

    (region,) = regions(function, x, side)
    sweep = Tiling("sweep", (1,) * len(describe(region.nodes).axes), 32)
    blocks = [tiling for tiling in tilings(describe(region.nodes), ALWAYS_FULL) if tiling.form == "block"]
    sweeps = seed % 2 and (kind == "avg" or device == "cuda")  # the interpreter takes a maximum one element at a time
    assert_accepted(region, sweep if sweeps or not blocks else draw.choice(blocks), device)


@pytest.mark.parametrize("tiling", [Tiling("block", (2, 2), 128, 4), Tiling("sweep", (1, 1), 16)], ids=str)
def test_a_maximum_keeps_nan_and_ignores_padding(tiling, device):
    x = -1 - torch.rand(1, 1, 6, 8)
    x[..., 1, 3], x[..., 3:, 5:] = torch.nan, -torch.inf
    (region,) = regions(lambda x: F.max_pool2d(x, 3, 2, 1), x)
    (result,) = interpreter.run(render(describe(region.nodes), tiling), [x], device)
    torch.testing.assert_close(result, F.max_pool2d(x, 3, 2, 1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool2d(x.view(2, 4, 16, 8), 2).flatten(1).relu(),
        lambda x: (F.avg_pool2d(y := x.relu(), 2), y),
        lambda x: F.avg_pool2d(x, 8) * x,
    ],
)
def test_what_stays_outside(function):
    (region,) = regions(function, meta(2, 8, 8, 8))
    assert [node.target for node in region.nodes] == [torch.ops.aten.avg_pool2d.default]


@pytest.mark.parametrize(
    "function", [lambda x: F.max_pool2d(x, 2, return_indices=True), lambda x: F.avg_pool2d(x.double(), 2)]
)
def test_poolings_that_are_left_to_inductor(function):
    assert regions(function, meta(2, 8, 8, 8)) == []


@pytest.mark.parametrize("x", [meta(2, 8, 16, 16), channels_last(meta(64, 64, 64, 64))], ids=["small", "channels-last"])
def test_nothing_is_proposed_where_inductor_does_the_same(x):
    (region,) = regions(lambda x: F.max_pool2d(x, 2), x)
    assert TEMPLATE.propose(region.nodes, Tf32.NONE, HOPPER) == []


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_compiles_and_fits(card):
    (region,) = regions(lambda x: F.max_pool2d(x, 4), meta(64, 64, 128, 128))
    proposed = TEMPLATE.propose(region.nodes, Tf32.NONE, card)
    for candidate in proposed[0], proposed[-1]:
        assert not any(binary.objection(card) for binary in build(candidate, region.problem.inputs, card.arch))


def test_overlapping_windows_past_two_billion_elements_load_vectors():
    x = meta(4096, 64, 112, 112)
    (region,) = regions(lambda x: F.max_pool2d(x, 3, 2, 1), x)
    with triton_api.compiling_only(90) as kernels:
        TEMPLATE.propose(region.nodes, Tf32.NONE, HOPPER)[0].load()(x)
    assert 0 < kernels[0].asm["ptx"].count("ld.global.v4") == kernels[0].asm["ptx"].count("ld.global")


@pytest.mark.gpu
@pytest.mark.parametrize("window", [3, 7])
@whole_card()
def test_past_two_billion_elements(window):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GB of free GPU memory")
    x = torch.randn(2049, 1, 1024, 1024, dtype=FP16, device="cuda")
    (region,) = regions(lambda x: F.max_pool2d(x, window, 2, 1), x)
    for candidate in TEMPLATE.propose(region.nodes, Tf32.NONE, Card.of(x.device)):
        (result,) = candidate.load()(x)
        for part in (slice(2), slice(-2, None)):
            assert torch.equal(result[part], F.max_pool2d(x[part], window, 2, 1)), candidate.name

"""Matmul epilogues that reduce along N: their regions, and their values on the card or in Triton's interpreter."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen.build import build
from burnish.codegen.matmul.propose import candidates
from burnish.codegen.matmul.space import tilings
from burnish.codegen.matmul.spec import describe
from burnish.codegen.matmul.tiling import Tiling
from burnish.codegen.reduce import propose as reduction
from burnish.compiler.partition import partition
from burnish.compiler.stitch import stitch
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec

from support import interpreter
from support.graphs import CARDS, HOPPER, kernel, meta, trace
from support.matmul import assert_accepted, require
from support.plans import edited
from support.whole_card import whole_card

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

# The interpreter takes a maximum element by element, so the portable tiles are small.
POINTERS = Tiling("tiled", 16, 16, 32, 4, 3)
SPLIT_K = Tiling("tiled", 16, 32, 32, 4, 3, splits=2, tma=True, overlap=True)
ONE_TILE = replace(POINTERS, block_n=64)
PERSISTENT = Tiling("persistent", 128, 32, 64, 8, 3, tma=True)
TILINGS = [POINTERS, SPLIT_K, ONE_TILE, PERSISTENT, replace(PERSISTENT, block_m=64, block_n=64, warps=4)]


def head_loss(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float().flatten(0, -2), target.flatten())


def capped_log_probabilities(x, weight, bias, target):
    logits = 30 * (F.linear(x, weight, bias) / 30).tanh()
    return (logits.log_softmax(-1) * bias).gather(-1, target)


def statistics(a, b, gain):
    y = (a @ b).relu()
    return y.amax(-1, keepdim=True) * gain - y.mean(-1, keepdim=True), (y - 1).min(-1).values


def gated_logsumexp(x, gate, up):
    return (F.silu(F.linear(x, gate)) * F.linear(x, up)).logsumexp(-1)


def indices(*shape):
    return meta(*shape, dtype=torch.int64)


CASES = {
    "cross-entropy": (head_loss, lambda d: (meta(2, 9, 72, dtype=d), meta(40, 72, dtype=d), indices(2, 9))),
    "log-probabilities": (
        capped_log_probabilities,
        lambda d: (meta(2, 7, 72, dtype=d), meta(40, 72, dtype=d), meta(40, dtype=d), indices(2, 7, 1)),
    ),
    "batched-statistics": (statistics, lambda d: (meta(2, 5, 72, dtype=d), meta(2, 72, 40, dtype=d), meta(5, 1))),
    "gated-logsumexp": (gated_logsumexp, lambda d: (meta(12, 72, dtype=d), *(meta(40, 72, dtype=d) for _ in range(2)))),
}


def sites(function, *tensors):
    return partition(trace(function, *tensors).graph, Tf32.NONE)


def reduces(region):
    return describe(region.nodes, False).reduced is not None


def reducing_region(function, *tensors):
    (site,) = sites(function, *tensors)
    assert reduces(site.regions[0])
    return site.regions[0]


def placed(tensors, device):
    """With the same strides on a device, since a region's constants name theirs."""
    return [TensorSpec.of(each).empty(device) for each in tensors]


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_values(case, dtype, tiling, device):
    function, tensors = CASES[case]
    assert_accepted(reducing_region(function, *placed(tensors(dtype), device)), tiling, device)


BEFORE = [
    lambda y, c: y,
    lambda y, c: y.masked_fill(c > 1, -3.0),
    lambda y, c: y.tanh() * c,
    lambda y, c: F.gelu(y + c),
    lambda y, c: (y - c).abs() * 0.5,
]
REDUCTIONS = [
    lambda y, t: y.sum(-1, keepdim=True),
    lambda y, t: y.mean(-1).unsqueeze(-1),
    lambda y, t: y.amax(-1, keepdim=True),
    lambda y, t: y.min(-1, keepdim=True).values,
    lambda y, t: y.logsumexp(-1, keepdim=True),
    lambda y, t: (y - y.amax(-1, keepdim=True)).exp().mean(-1, keepdim=True),
    lambda y, t: y.log_softmax(-1).gather(-1, t),
    lambda y, t: y.softmax(-1).gather(-1, t),
    lambda y, t: y.unflatten(-1, (1, -1)).amin((-2, -1)).unsqueeze(-1),
]
AFTER = [lambda r, c: r, lambda r, c: F.leaky_relu(r) * c, lambda r, c: (r > c, r.squeeze(-1) / 3)]


@pytest.mark.parametrize("seed", range(24))
def test_random_sizes_strides_and_epilogues(seed, device, request):
    if (seed, device) == (18, "cuda"):
        reason = "the split keeps 22 bits, which an exponential of a 16-term sum shows, so the judge rejects it"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    draw = random.Random(seed)
    batch, m, n, k = (draw.choice(sizes) for sizes in ([1, 1, 2], [1, 2, 7, 19], [4, 7, 32, 70], [5, 16, 65]))
    m += 64 * (device == "cuda")  # the error of a few sums is a matter of luck, and a card sees many more draws
    dtype, before, after = draw.choice([FP32, FP16, BF16]), draw.choice(BEFORE), draw.choice(AFTER)
    reductions = draw.sample(REDUCTIONS, draw.choice([1, 2]))

    def matrices(rows, cols):
        return draw.choice(
            [
                meta(batch, rows, cols, dtype=dtype),
                meta(batch, cols, rows, dtype=dtype).mT,
                meta(batch, rows, cols + 3, dtype=dtype)[..., 3:],
                meta(batch, 1, cols, dtype=dtype).expand(-1, rows, -1),
            ]
        )

    def function(a, b, per_element, per_row, target):
        y = before(torch.bmm(a, b), per_element).float()
        return [after(each(y, target), per_row) for each in reductions]

    tensors = matrices(m, k), matrices(k, n), matrices(m, n), matrices(m, 1), indices(batch, m, 2)[..., 1:]
    region = reducing_region(function, *placed(tensors, device))
    proposed = tilings(describe(region.nodes, False), require(POINTERS, device))
    narrow = [each for each in proposed if each.form == "tiled" and each.block_n <= 32]
    assert_accepted(region, draw.choice(proposed if device == "cuda" else narrow), device)


def run(function, tensors, tiling, device):
    """The outputs of the reducing kernel, which must take these tensors as they are."""
    region = reducing_region(function, *tensors)
    assert [node.op for node in region.inputs] == ["placeholder"] * len(tensors)
    return interpreter.run(kernel(region, tiling, require(tiling, device)), tensors, device)


def everything(a, b, c, target):
    y = a @ b + c
    return y.sum(1), y.amax(1), y.amin(1), y.logsumexp(1), y.log_softmax(1).gather(1, target)


def in_float64(function, tensors):
    return [
        each.float() for each in function(*(each.double() if each.is_floating_point() else each for each in tensors))
    ]


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_infinities_and_nans_are_pytorchs(tiling, device):
    a, b, c, target = torch.randn(12, 40), torch.randn(40, 40), torch.randn(12, 40), torch.full((12, 1), 35)
    c[0, :32], c[1], c[2, 32:], c[3, 3], c[4, 35], c[5, 20] = *[-torch.inf] * 3, torch.inf, torch.inf, torch.nan
    c[6, 1], c[6, 39], c[7], c[8] = torch.inf, -torch.inf, -1e4, 1e4
    a[9, 0], a[10, 39] = torch.inf, torch.nan
    found, exact = run(everything, [a, b, c, target], tiling, device), in_float64(everything, [a, b, c, target])
    torch.testing.assert_close(found, exact, equal_nan=True, atol=2e-3, rtol=1e-5)  # an ulp of 1e4 is 1e-3


def test_a_target_out_of_range_gives_nan(device):
    a, b, c = torch.randn(6, 8), torch.randn(8, 40), torch.randn(6, 40)
    target = torch.tensor([[39], [0], [40], [-1], [1 << 32], [1 << 40]])
    picked = run(everything, [a, b, c, target], POINTERS, device)[-1]
    assert picked[2:].isnan().all()
    torch.testing.assert_close(picked[:2], everything(a[:2], b, c[:2], target[:2])[-1])


def test_more_tiles_than_the_join_takes_at_once(device):
    tensors = [torch.randn(2, 2), torch.randn(2, 2070), torch.randn(2070), torch.tensor([[2069], [5]])]
    tensors[2][-2] = 9

    def function(a, b, c, target):
        return ((a @ b + c).log_softmax(1).gather(1, target),)

    torch.testing.assert_close(run(function, tensors, POINTERS, device), in_float64(function, tensors))


def test_a_scaled_product_far_from_zero_has_its_maximum_as_logsumexp(device):
    """On a card, `y * 0.3 - max` as one FMA would miss zero by hundreds."""
    tensors = [torch.randn(16, 32) * 1e10, torch.randn(32, 32)]

    def function(a, b):
        return ((a @ b * 0.3).logsumexp(1),)

    torch.testing.assert_close(run(function, tensors, POINTERS, device), in_float64(function, tensors))


def half_in_doubt():
    """Every term counts as much as every other, though in the even rows and the last columns they span 2^80."""
    factors = torch.empty(64).uniform_(-40, 40).round().exp2()
    a, b = torch.randn(40, 128), torch.randn(128, 40)
    a[1::2, :64], b[:64, :20] = 0, 0
    a[:, :64] *= factors
    b[:64] /= factors[:, None]
    return [a, b, torch.randn(40, 40), torch.randint(40, (40, 1))]


@pytest.mark.parametrize("tiling", [*TILINGS, replace(SPLIT_K, splits=1, stream=True)], ids=str)
def test_repaired_rows_reach_the_reductions(tiling, device):
    tensors = half_in_doubt()
    found = run(everything, tensors, tiling, device)
    torch.testing.assert_close(found, in_float64(everything, tensors), atol=1e-4, rtol=1e-5)


def test_those_rows_need_the_repair():
    tensors = half_in_doubt()
    candidate = kernel(reducing_region(everything, *tensors), POINTERS)
    source = candidate.source.replace("if any_doubt(doubt_ptr, first", "if 0 and any_doubt(doubt_ptr, first")
    sums = interpreter.run(replace(candidate, source=source), tensors)[0]
    assert (sums - everything(*tensors)[0]).norm() > 0.1 * sums.norm()


def test_the_loss_of_a_head_with_ignored_tokens(device):
    x, weight, target = torch.randn(2, 9, 24), torch.randn(50, 24), torch.randint(50, (2, 9))
    target[:, :4] = -100
    module = trace(head_loss, x, weight, target)
    region = partition(module.graph, Tf32.NONE)[0].regions[0]
    candidate = kernel(region, POINTERS, require(POINTERS, device))

    class Stitched(torch.fx.Interpreter):
        def run_node(self, node):
            if node in region.outputs:
                return interpreter.run(candidate, [self.env[each] for each in region.inputs], device)[0]
            return None if node in region.nodes else super().run_node(node)

    loss = Stitched(module, garbage_collect_values=False).run(x, weight, target)
    torch.testing.assert_close(loss, head_loss(x, weight, target))


def large_head(dtype=BF16, tokens=2048):
    return meta(tokens, 1024, dtype=dtype), meta(50257, 1024, dtype=dtype), indices(tokens)


def test_a_head_stores_one_number_a_token_and_keeps_its_other_choices():
    graph = trace(head_loss, *large_head()).graph
    (site,) = partition(graph, Tf32.NONE)
    fused, product, loss = site.regions
    assert [spec.shape for spec in fused.problem.outputs] == [(2048, 1)]
    assert [spec.shape for spec in product.problem.outputs] == [(2048, 50257)]
    assert reduction.find(graph, set(product.nodes)) == [[list(loss.nodes)]]
    assert site.template.propose(loss.nodes, Tf32.NONE, HOPPER) == reduction.candidates(loss.nodes, Tf32.NONE, HOPPER)


@pytest.mark.parametrize(("winners", "calls"), [([0, 1, 2], 1), ([1, 2], 2), ([2], 1)])
def test_the_later_choices_are_stitched_where_the_first_has_no_winner(winners, calls):
    tensors = torch.randn(300, 8), torch.randn(500, 8), torch.randint(500, (300,))
    module = trace(head_loss, *tensors)
    (site,) = partition(module.graph, Tf32.NONE)
    problems = [site.regions[index].problem for index in winners]
    stitch(module.graph, Plan({problem.key: edited(problem) for problem in problems}), Tf32.NONE)
    module.recompile()
    assert [getattr(node.target, "namespace", "") for node in module.graph.nodes].count("burnish") == calls
    torch.testing.assert_close(module(*tensors), head_loss(*tensors))


def test_logits_that_are_returned_are_left_to_the_reduction_template():
    def function(x, weight, target):
        logits = F.linear(x, weight)
        return logits, F.cross_entropy(logits.float(), target)

    product, loss = sites(function, *large_head())
    assert not reduces(product.regions[0]) and loss.template is reduction.TEMPLATE


def test_a_few_tokens_keep_the_transposed_product():
    assert not reduces(sites(head_loss, *large_head(tokens=8))[0].regions[0])


NOT_REDUCED = {
    "softmax": lambda y, t: y.softmax(1),
    "along-m": lambda y, t: y.sum(0),
    "over-everything": lambda y, t: y.sum(),
    "over-groups": lambda y, t: y.view(8, 2, 4).amax(2),
    "variance": lambda y, t: y.var(1),
    "indices": lambda y, t: y.max(1),
    "a-count": lambda y, t: (y > 0).sum(1),
    "second-sweep": lambda y, t: (y - y.mean(1, keepdim=True)).abs().sum(1),
    "shift-that-is-no-maximum": lambda y, t: (y - y.amin(1, keepdim=True)).exp().sum(1),
    "shift-added": lambda y, t: torch.sub(y, y.amax(1, keepdim=True), alpha=-1).exp().sum(1),
    "maxima-of-rows-along-columns": lambda y, t: (y - y.amax(1)).exp().sum(1),
    "two-picks-a-row": lambda y, t: y.gather(1, t.expand(8, 2)),
    "index-from-inside": lambda y, t: y.gather(1, (y.sum(1, keepdim=True) > 0).long()),
    "index-that-waits-outside": lambda y, t: y.gather(1, y.sum(1).argsort().unsqueeze(1)),
    "mask-on-a-late-tile": lambda y, t: torch.where(y > 0, y.softmax(1), y).gather(1, t),
}


@pytest.mark.parametrize("case", NOT_REDUCED)
def test_what_needs_the_whole_result_is_not_reduced(case):
    (site,) = sites(lambda a, b, t: NOT_REDUCED[case](a @ b, t), meta(8, 4), meta(4, 8), indices(8, 1))
    assert not any(map(reduces, site.regions))


def test_a_row_may_be_broadcast_again_outside():
    region = reducing_region(lambda a, b, c: (a @ b).logsumexp(1, keepdim=True) + c, *(meta(8, 8) for _ in range(3)))
    assert [spec.shape for spec in region.problem.outputs] == [(8, 1)]


def test_constants_come_inside_unless_they_are_multiplied():
    region = reducing_region(lambda b: (b.new_full((8, 8), 2.0) @ b).logsumexp(1), meta(8, 8))
    assert [spec.shape for spec in region.problem.inputs] == [(8, 8), (8, 8)]


def objections(region, candidate, card):
    return [found for binary in build(candidate, region.problem.inputs, card.arch) if (found := binary.objection(card))]


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_first_choice_compiles_for_and_fits_each_card(dtype, card):
    region = reducing_region(head_loss, *large_head(dtype))
    found = []
    for candidate in candidates(region.nodes, Tf32.NONE, card)[:3]:
        found.append(objections(region, candidate, card))
        if not found[-1]:
            break
    assert not found[-1], found


@pytest.mark.parametrize("tiling", [*TILINGS[-2:], replace(PERSISTENT, splits=2, overlap=True)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_persistent_form_compiles_without_spills(case, tiling):
    function, tensors = CASES[case]
    region = reducing_region(function, *tensors(BF16))
    assert objections(region, kernel(region, tiling), HOPPER) == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_proposed_kernels_are_right_and_repeat_bit_for_bit(dtype):
    a, b = torch.randn(1000, 328, dtype=dtype, device="cuda"), torch.randn(328, 20008, dtype=dtype, device="cuda")
    target = torch.randint(20008, (1000, 1), device="cuda")
    region = reducing_region(lambda a, b, t: (a @ b).float().log_softmax(1).gather(1, t), a, b, target)
    exact = (a.double() @ b.double()).log_softmax(1).gather(1, target).float()
    for candidate in candidates(region.nodes, Tf32.NONE, require(POINTERS, "cuda")):
        assert interpreter.check(region.problem, candidate, "cuda").fault is None, candidate.name
        (first,), (second,) = (candidate.load()(a, b, target) for _ in range(2))
        assert torch.equal(first, second), candidate.name
        torch.testing.assert_close(first, exact, atol=1e-3, rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [Tiling("tiled", 64, 64, 32, 4, 3), PERSISTENT], ids=str)
@pytest.mark.parametrize(("rows", "depth", "cols"), [(2**15 + 128, 64, 2**16), (2**21 + 128, 1024, 128)])
@whole_card()
def test_a_product_or_an_operand_past_two_to_the_31(rows, depth, cols, tiling):
    a, b = torch.randn(rows, depth, dtype=BF16, device="cuda"), torch.randn(depth, cols, dtype=BF16, device="cuda")
    target = torch.randint(cols, (rows, 1), device="cuda")

    def function(a, b, target):
        return (a @ b).float().log_softmax(1).gather(1, target)

    (found,) = kernel(reducing_region(function, a, b, target), tiling, require(tiling, "cuda")).load()(a, b, target)
    exact = function(a[-256:].double(), b.double(), target[-256:])
    torch.testing.assert_close(found[-256:], exact, atol=2e-3, rtol=1e-4)

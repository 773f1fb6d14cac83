"""Values of the attention template: on the card if there is one, and in Triton's interpreter."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen.attention import propose
from burnish.codegen.attention.spec import describe
from burnish.codegen.build import preload
from burnish.core.device import Card
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32
from burnish.judge.float64 import Float64

from support import interpreter
from support.attention import (
    attend,
    causal,
    distance,
    operands,
    region_of,
    repeated,
    small_kernel,
)
from support.attention_cases import CHANGES, GPU_OPS, MASKS, SPELLINGS, hidden_blocks, random_layout, with_sides
from support.whole_card import whole_card

aten = torch.ops.aten

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def assert_accepted(region, device, **settings):
    candidate = small_kernel(region, **settings)
    found = interpreter.check(region.problem, candidate, device)
    assert found.fault is None, f"{region.problem.title}, {region.problem.inputs}, {candidate.name}: {found.fault}"


def inputs_among(tensors, region):
    """In the region's order. It must read the traced function's arguments as they are."""
    arguments = region.nodes[0].graph.find_nodes(op="placeholder")
    return [tensors[arguments.index(node)] for node in region.inputs]


def assert_like_eager(function, tensors, device, **settings):
    """On these very values, NaN and infinities included."""
    region = region_of(function, *tensors)
    (result,) = interpreter.run(small_kernel(region, **settings), inputs_among(tensors, region), device)
    expected = function(*tensors)
    torch.testing.assert_close(result.view(expected.shape), expected, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("case", CHANGES)
def test_changes_of_scores(case, device):
    change, sides = CHANGES[case]
    tensors = with_sides(operands(2, 2, 1, 21, 50, 16, dtype=BF16, device=device), sides)
    assert_accepted(region_of(attend(change), *tensors), device)


@pytest.mark.parametrize("seed", range(3 * len(CHANGES)))
def test_random_shapes_strides_and_settings(seed, device):
    rng = random.Random(seed)
    change, sides = list(CHANGES.values())[seed % len(CHANGES)]
    batch, key_heads, group = rng.choice([(1, 1, 1), (1, 2, 1), (2, 1, 2), (1, 2, 2), (1, 1, 3), (2, 2, 1)])
    queries, keys = rng.choice([1, 3, 16, 19, 33]), rng.choice([7, 32, 41, 64])
    depth, width = rng.choice([(8, 8), (16, 16), (24, 40), (33, 5)])
    dtype = rng.choice([FP32, FP16, BF16])
    tensors = with_sides(
        operands(batch, key_heads * group, key_heads, queries, keys, depth, width, dtype, device), sides
    )
    tensors = [random_layout(rng, each) if rng.random() < 0.4 else each for each in tensors]
    settings = {"block_m": rng.choice([16, 32]), "block_n": rng.choice([16, 32]), "splits": rng.choice([1, 1, 1, 2, 3])}
    settings |= {name: rng.random() < share for name, share in (("lazy", 0.3), ("tma", 0.7), ("skip", 0.8))}
    settings |= {
        "polynomial": dtype is not FP32 and seed % 3 == 0,
        "estimate": settings["splits"] == 1 and seed % 2 == 0,
    }
    settings |= {"block_d": 16, "block_e": 16} if rng.random() < 0.3 else {}
    assert_accepted(region_of(attend(change), *tensors), device, **settings)


@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
@pytest.mark.parametrize("case", SPELLINGS)
def test_spellings(case, dtype, device):
    function, shapes = SPELLINGS[case]
    tensors = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
    assert_accepted(region_of(function, *tensors), device)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("case", ["plain", "causal", "grouped", "bias", "boolean-mask"])
def test_scaled_dot_product_attention(case, dtype, device):
    def function(q, k, v, *mask):
        k, v = (k, v) if case == "grouped" else (repeated(k, 4), repeated(v, 4))
        settings = {"is_causal": case in ("causal", "grouped"), "enable_gqa": case == "grouped", "scale": 0.2}
        return F.scaled_dot_product_attention(q, k, v, *mask, **settings).transpose(1, 2).contiguous()

    sides = {"bias": ["1hqk"], "boolean-mask": ["b1qk?"]}.get(case, [])
    tensors = with_sides(operands(1, 4, 2, 24, 48, 16, dtype=dtype, device=device), sides)
    assert_accepted(region_of(function, *tensors), device)


@pytest.mark.parametrize(("queries", "keys"), [(20, 37), (37, 20)])
@pytest.mark.parametrize("op", GPU_OPS)
def test_the_gpus_fused_ops_in_float64_and_as_kernels(op, queries, keys):
    tensors = [torch.randn(2, 2, *shape) for shape in ((queries, 8), (keys, 8), (keys, 8), (queries, keys))]
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if op == "flash" else 0)
    mask = torch.where(seen, 0 if op == "flash" else tensors[3], -math.inf).double()
    expected = F.scaled_dot_product_attention(*(each.double() for each in tensors[:3]), mask)
    fakes = [each.to("meta") for each in tensors]
    region = region_of(GPU_OPS[op], *fakes)
    inputs = inputs_among(tensors, region)
    with Float64():
        (exact,) = region.problem.load()(*inputs)
    torch.testing.assert_close(exact, expected)
    assert exact.stride() == GPU_OPS[op](*fakes).stride()
    torch.testing.assert_close(interpreter.run(small_kernel(region), inputs)[0], expected.float())


def test_float64_attention_in_pieces_gives_the_logsumexp_too(monkeypatch):
    monkeypatch.setattr("burnish.judge.attention._MOST_SCORES", 100)
    q, k, v = torch.randn(2, 4, 9, 8), torch.randn(2, 2, 30, 8), torch.randn(2, 2, 30, 8)
    with Float64():
        result, logsumexp, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.5)
    scores = causal(q.double() @ repeated(k, 4).double().mT * 0.5)
    torch.testing.assert_close(result, scores.softmax(-1) @ repeated(v, 4).double())
    torch.testing.assert_close(logsumexp, scores.logsumexp(-1))


@pytest.mark.parametrize(
    "planted", ["nothing", "nan-key", "inf-key", "nan-value", "inf-value", "nan-query", "nan-mask"]
)
@pytest.mark.parametrize("case", MASKS)
def test_skipping_keeps_what_hidden_blocks_do_to_the_result(case, planted, device):
    change, fill = MASKS[case]
    q, k, v, mask = *torch.randn(3, 2, 2, 64, 8), hidden_blocks(fill)
    if planted != "nothing":
        number, name = planted.split("-")
        {"query": q, "key": k, "value": v, "mask": mask}[name][0, 0, 3 if name == "mask" else 60, -4] = float(number)
    assert_like_eager(attend(change), [each.clone() for each in (q, k, v, mask)], device)


@pytest.mark.parametrize("settings", [{"splits": 3}, {"estimate": True}], ids=str)
@pytest.mark.parametrize("case", MASKS)
def test_so_does_skipping_with_split_keys_or_an_estimated_maximum(case, settings, device):
    change, fill = MASKS[case]
    q, k, v, mask = *torch.randn(3, 2, 1, 64, 8), hidden_blocks(fill)
    v[0, 0, 40, 3] = math.nan if case in ("replaced", "tensor-of-inf") else 0
    assert_like_eager(attend(change), [each.clone() for each in (q, k, v, mask)], device, **settings)


def test_a_score_that_outgrows_its_mask_is_seen(device):
    q, k, v = (torch.rand(1, 2, 48, 8) for _ in range(3))
    k[0, 1, 40] = 1e5
    function = attend(lambda scores: scores + torch.where(distance(scores) < 0, -1e4, 0.0))
    torch.testing.assert_close(function(q, k, v)[0, 0, 1], v[0, 1, 40])
    assert_like_eager(function, [q, k, v], device)


@pytest.mark.parametrize("settings", [{}, {"splits": 2}, {"estimate": True}], ids=str)
@pytest.mark.parametrize("case", ["replaced", "added", "tensor-of-minimum"])
def test_hidden_blocks_are_really_skipped(case, settings, device):
    """The kernel is edited to count each row's blocks instead."""
    change, fill = MASKS[case]
    tensors = [*(torch.randn(1, 2, 64, 8) for _ in range(3)), hidden_blocks(fill)[:1]]
    region = region_of(attend(change), *tensors)
    source = small_kernel(region, **settings).source.replace("totals * shares", "totals")
    source = source.replace("total += tl.sum(weights, 1)", "total += 1").replace("total * decay", "total")
    counting = Candidate("counting", "kernel", source.replace("sums * (1.0 / total)", "total"))
    (counts,) = interpreter.run(counting, inputs_among(tensors, region), device)
    assert counts[0, ::16, 0, 0].tolist() == [1, 2, 3, 3 if case.startswith("tensor") else 4]


@pytest.mark.parametrize("settings", [{}, {"lazy": True}, {"splits": 3}, {"estimate": True}], ids=str)
def test_huge_and_growing_scores(settings, device):
    q, k, v = torch.ones(1, 2, 5, 8), torch.arange(80.0).view(1, 1, 80, 1).repeat(1, 2, 1, 8), torch.randn(1, 2, 80, 8)
    q *= torch.tensor([0.01, 0.1, 1, 1e15, -1e15]).view(5, 1)
    assert_like_eager(attend(), [q, k, v], device, **settings)


def test_the_polynomial_is_close_and_keeps_zeros_and_nan(device):
    """With one key that scores 0 and one that scores `x`, the result is `x`'s sigmoid. The second is a polynomial's."""
    x = torch.cat([torch.linspace(-9, 0, 61), torch.tensor([-1e4, -math.inf, math.nan])])
    bias, v = torch.full((64, 16), -math.inf), torch.zeros(16, 16, dtype=FP16)
    bias[:, 0], bias[:, 8], v[8] = 0, x, 1
    tensors = [torch.zeros(64, 16, dtype=FP16), v * 0, v, bias]
    region = region_of(lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1).half() @ v, *tensors)
    inputs = inputs_among(tensors, region)
    plain, mixed = (interpreter.run(small_kernel(region, polynomial=each), inputs, device)[0] for each in (False, True))
    torch.testing.assert_close(mixed[:, 0].float(), x.sigmoid(), rtol=1.1e-3, atol=0, equal_nan=True)
    assert not torch.equal(plain[:61], mixed[:61])


def test_tf32_is_rounded_to_nearest(device):
    q, k, v = (torch.rand(1, 2, 32, 16) for _ in range(3))
    (result,) = interpreter.run(small_kernel(region_of(attend(), q, k, v), arithmetic="tf32"), [q, k, v], device)
    errors = result / attend()(q, k, v) - 1
    assert 1e-6 < errors.abs().max() < 5e-4 and errors.mean().abs() < 5e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "case", "dtype"),
    [
        ((2, 8, 2, 1000, 1000, 128), "soft-cap", BF16),
        ((2, 8, 8, 1024, 1024, 64), "bias", FP16),
        ((2, 8, 2, 1000, 1000, 80), "padding", BF16),
        ((2, 8, 8, 1024, 1024, 64), "causal", FP32),
        ((2, 8, 2, 1, 9000, 128), "added-mask", BF16),
        ((1, 2, 2, 300, 300, 520), "none", FP16),
    ],
    ids=str,
)
def test_proposed_kernels_are_right_and_repeat_bit_for_bit(sizes, case, dtype):
    change, sides = CHANGES[case]
    region = region_of(attend(change), *with_sides(operands(*sizes, dtype=dtype, device="cuda"), sides))
    inputs = [spec.holding(torch.randn(spec.shape, device="cuda").relu()) for spec in region.problem.inputs]
    card = Card.of(torch.device("cuda"))
    for candidate in propose.candidates(region.nodes, Tf32.NONE, card):
        assert interpreter.check(region.problem, candidate, "cuda").fault is None, candidate.name
        forward = candidate.load()
        (first,) = forward(*inputs)
        assert all(torch.equal(first, forward(*inputs)[0]) for _ in range(10)), candidate.name


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    def function(q, k, v):
        return causal(q @ k.mT / 8).softmax(-1) @ v

    shape = 2**16 + 3, 256, 128
    region = region_of(function, *(torch.empty(shape, dtype=FP16, device="meta") for _ in range(3)))
    assert describe(region.nodes).band and math.prod(shape) > 2**31
    candidates = propose.candidates(region.nodes, Tf32.NONE, Card.of(torch.device("cuda")))
    for candidate in candidates:
        preload(candidate, region.problem.inputs)
    with whole_card():
        x = torch.randn(shape, dtype=FP16, device="cuda")
        for candidate in candidates:
            (result,) = candidate.load()(x, x, x)
            for part in (slice(2), slice(-2, None)):
                expected = function(*[x[part].double()] * 3)
                torch.testing.assert_close(result[part].double(), expected, rtol=2e-3, atol=2e-3, msg=candidate.name)
            del result
        del x

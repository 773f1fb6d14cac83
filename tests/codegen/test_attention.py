"""Values of the attention template: on the card if there is one, and in Triton's interpreter."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen.attention import propose
from burnish.codegen.attention.spec import describe
from burnish.core.device import Card
from burnish.core.precision import Tf32
from burnish.judge.float64 import Float64

from support import interpreter
from support.attention import (
    added_causal,
    alibi,
    attend,
    causal,
    distance,
    lowest,
    operands,
    region_of,
    repeated,
    small_kernel,
    soft_cap,
    window,
)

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
    torch.testing.assert_close(result, function(*tensors), rtol=1e-4, atol=1e-5, equal_nan=True)


# Each change of scores, and the shapes of its further arguments, in batch, heads, queries and keys.
CHANGES = {
    "none": (lambda scores: scores, []),
    "causal": (causal, []),
    "added-causal": (added_causal, []),
    "window": (window(20), []),
    "two-sided-window": (lambda scores: scores.masked_fill(distance(scores).abs() > 9, lowest(scores)), []),
    "soft-cap": (lambda scores: added_causal(soft_cap(scores)), []),
    "alibi": (lambda scores: causal(alibi(scores)), []),
    "added-alibi": (lambda scores: added_causal(alibi(scores)), []),
    "bias": (lambda scores, bias: scores + bias, ["1hqk"]),
    "bias-and-causal": (lambda scores, bias: added_causal(scores + bias), ["1hqk"]),
    "added-mask": (lambda scores, mask: scores + mask, ["b1qk"]),
    "boolean-mask": (lambda scores, mask: scores.masked_fill(mask, -math.inf), ["b1qk?"]),
    "padding": (lambda scores, mask: scores.masked_fill(~mask | (distance(scores) < 0), lowest(scores)), ["b11k?"]),
    "prefix": (lambda s: s.masked_fill((distance(s) < 0) & (torch.arange(s.shape[3], device=s.device) > 4), -1e4), []),
    "masked-then-scaled": (lambda scores: scores.masked_fill(distance(scores) < 0, -3e4) * 0.7, []),
    "temperature": (lambda scores, factor: scores.clamp(-2, 2) * factor.sigmoid(), ["1h11"]),
}


def with_sides(tensors, sides):
    q, k, _ = tensors
    sizes = dict(zip("bhq", q.shape, strict=False)) | {"k": k.shape[2], "1": 1}
    dtypes = [torch.bool if side.endswith("?") else q.dtype for side in sides]
    shapes = [[sizes[letter] for letter in side[:4]] for side in sides]
    return [*tensors, *(q.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))]


@pytest.mark.parametrize("case", CHANGES)
def test_changes_of_scores(case, device):
    change, sides = CHANGES[case]
    tensors = with_sides(operands(2, 2, 1, 21, 50, 16, dtype=BF16, device=device), sides)
    assert_accepted(region_of(attend(change), *tensors), device)


def random_layout(rng, tensor):
    """Permuted, with gaps, and at times off its alignment."""
    strides, step = [0] * tensor.dim(), 1
    for dim in rng.sample(range(tensor.dim()), tensor.dim()):
        strides[dim] = step
        step *= tensor.shape[dim] + rng.choice([0, 0, 1])
    return tensor.new_empty(step + 1).as_strided(tensor.shape, strides, rng.choice([0, 1]))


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
    settings |= {"block_d": 16, "block_e": 16} if rng.random() < 0.3 else {}
    assert_accepted(region_of(attend(change), *tensors), device, **settings)


def by_einsum(q, k, v):
    weights = causal(torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.3).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)


def grouped_einsum(q, k, v):
    weights = causal(torch.einsum("bqhgd,bkhd->bhgqk", q, k)).softmax(-1)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights, v).contiguous()


def by_hand(q, k, v):
    scores = (q * 0.25) @ k.T
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def upcast(q, k, v):
    return ((q.float() @ k.float().mT).softmax(-1) @ v.float()).to(q.dtype)


def factored_bias(q, k, v, down, across):
    scores = (q @ k.mT).view(2, 20, 4, 6) + down[..., None] + across[..., None, :]
    return scores.view(2, 20, 24).softmax(-1) @ v


def math_backend(q, k, v, mask):
    return aten._scaled_dot_product_attention_math(q, k, v, mask, enable_gqa=True)[0]


SPELLINGS = {
    "einsum": (by_einsum, [(2, 20, 2, 8)] * 3),
    "grouped-einsum": (grouped_einsum, [(1, 20, 2, 3, 8), (1, 20, 2, 8), (1, 20, 2, 8)]),
    "by-hand": (by_hand, [(20, 8), (35, 8), (35, 12)]),
    "transposed": (lambda q, k, v: v @ (k.mT @ q).softmax(1), [(2, 8, 20), (2, 8, 35), (2, 12, 35)]),
    "baddbmm": (
        lambda q, k, v, bias: bias.baddbmm(q, k.mT, beta=0.5, alpha=0.3).softmax(-1) @ v,
        [(2, 20, 8), (2, 35, 8), (2, 35, 8), (2, 1, 35)],
    ),
    "one-tensor": (lambda x: (x @ x.mT / 8).softmax(-1) @ x, [(2, 20, 8)]),
    "keys-shared-by-the-batch": (attend(causal), [(1, 2, 20, 8), (1, 1, 20, 8), (1, 2, 20, 8)]),
    "broadcast-keys": (lambda q, k, v: causal(q @ k.mT).softmax(-1) @ v, [(3, 2, 20, 8), (1, 2, 20, 8), (1, 2, 20, 8)]),
    "two-products": (lambda q, k, v, r: (q @ r.mT + q @ k.mT).softmax(-1) @ v, [(2, 20, 8)] * 4),
    "upcast": (upcast, [(2, 20, 8)] * 3),
    "factored-bias": (factored_bias, [(2, 20, 8), (2, 24, 8), (2, 24, 8), (2, 20, 4), (2, 20, 6)]),
    "math-backend": (math_backend, [(1, 4, 20, 8), (1, 2, 35, 8), (1, 2, 35, 8), (20, 35)]),
}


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


GPU_OPS = {
    "flash": lambda q, k, v, _: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0],
    "efficient": lambda q, k, v, bias: aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, 0.0, True)[0],
    "cudnn": lambda q, k, v, bias: aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, 0.0, True)[0],
}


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
    monkeypatch.setattr("burnish.judge.float64._MOST_SCORES", 100)
    q, k, v = torch.randn(2, 4, 9, 8), torch.randn(2, 2, 30, 8), torch.randn(2, 2, 30, 8)
    with Float64():
        result, logsumexp, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.5)
    scores = causal(q.double() @ repeated(k, 4).double().mT * 0.5)
    torch.testing.assert_close(result, scores.softmax(-1) @ repeated(v, 4).double())
    torch.testing.assert_close(logsumexp, scores.logsumexp(-1))


def hidden_blocks(fill):
    """A causal mask with a hole in the middle and with 20 positions of padding in front, which see nothing."""
    seen = torch.ones(64, 64, dtype=torch.bool).tril()
    seen[48:, 32:48] = False
    return torch.stack([torch.where(each, 0, fill) for each in (seen, seen & (torch.arange(64) >= 20))])[:, None]


MASKS = {
    "replaced": (lambda scores, _: causal(scores), 0.0),
    "added": (lambda scores, _: added_causal(scores), 0.0),
    "rows-see-nothing": (lambda scores, _: scores.masked_fill(distance(scores) < 20, lowest(scores)), 0.0),
    "tensor-of-minimum": (lambda scores, mask: scores + mask, torch.finfo(FP32).min),
    "tensor-of-inf": (lambda scores, mask: scores + mask, -math.inf),
}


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


def test_a_score_that_outgrows_its_mask_is_seen(device):
    q, k, v = (torch.rand(1, 2, 48, 8) for _ in range(3))
    k[0, 1, 40] = 1e5
    function = attend(lambda scores: scores + torch.where(distance(scores) < 0, -1e4, 0.0))
    torch.testing.assert_close(function(q, k, v)[0, 0, 1], v[0, 1, 40])
    assert_like_eager(function, [q, k, v], device)


@pytest.mark.parametrize("case", ["replaced", "added", "tensor-of-minimum"])
def test_hidden_blocks_are_really_skipped(case, device):
    """The kernel is edited to count each row's blocks instead."""
    change, fill = MASKS[case]
    tensors = [*(torch.randn(1, 2, 64, 8) for _ in range(3)), hidden_blocks(fill)[:1]]
    region = region_of(attend(change), *tensors)
    candidate = small_kernel(region)
    source = candidate.source.replace("total += tl.sum(weights, 1)", "total += 1").replace("total * decay", "total")
    counting = type(candidate)("counting", "kernel", source.replace("sums * (1.0 / total)", "total"))
    (counts,) = interpreter.run(counting, inputs_among(tensors, region), device)
    assert counts[0, ::16, 0, 0].tolist() == [1, 2, 3, 3 if case.startswith("tensor") else 4]


@pytest.mark.parametrize("settings", [{}, {"lazy": True}, {"splits": 3}], ids=str)
def test_huge_and_growing_scores(settings, device):
    q, k, v = torch.ones(1, 2, 5, 8), torch.arange(80.0).view(1, 1, 80, 1).repeat(1, 2, 1, 8), torch.randn(1, 2, 80, 8)
    q *= torch.tensor([0.01, 0.1, 1, 1e15, -1e15]).view(5, 1)
    assert_like_eager(attend(), [q, k, v], device, **settings)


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

    x = torch.randn(2**16 + 3, 256, 128, dtype=FP16, device="cuda")
    region = region_of(function, *(torch.empty_like(x, device="meta") for _ in range(3)))
    assert describe(region.nodes).band and x.numel() > 2**31
    for candidate in propose.candidates(region.nodes, Tf32.NONE, Card.of(x.device)):
        (result,) = candidate.load()(x, x, x)
        for part in (slice(2), slice(-2, None)):
            expected = function(*[x[part].double()] * 3)
            torch.testing.assert_close(result[part].double(), expected, rtol=2e-3, atol=2e-3, msg=candidate.name)
        del result

"""Values of the reduction template: on the card if there is one, and in Triton's interpreter."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen.reduce.match import around
from burnish.codegen.reduce.ops import Reducer
from burnish.codegen.reduce.render import render
from burnish.codegen.reduce.space import tilings
from burnish.codegen.reduce.spec import describe
from burnish.codegen.reduce.tiling import Tiling
from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.compiler.regions import Region
from burnish.core.device import Card
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

from support import interpreter
from support.graphs import HOPPER, meta, trace
from support.whole_card import whole_card

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
FORMS = ["resident", "looped", "split", "relay"]
TWO_SMS = replace(HOPPER, processors=2)  # so that a relay's sweeps interleave in a small problem


def add_rms_norm(x, residual, weight):
    hidden = x + residual
    wide = hidden.float()
    return hidden, (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * (1 + weight)


def batch_norm(x, weight, bias, mean, variance):
    y, _, _, mean, variance = torch.ops.aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, True, 0.1, 1e-5
    )
    return y.relu(), mean, variance


def spelled_out_norm(x, dim=-1):
    centred = x - x.mean(dim, keepdim=True)
    return centred / (centred.pow(2).mean(dim, keepdim=True) + 1e-3).sqrt()


def softmax_gradient(gradient, y):
    return y * (gradient - (gradient * y).sum(-1, keepdim=True))


def channels_last(*shape):
    return meta(*shape).contiguous(memory_format=torch.channels_last)


CASES = {
    "softmax": (lambda x: x.softmax(-1), [meta(3, 50)]),
    "log-softmax-middle": (lambda x: x.log_softmax(1), [meta(2, 21, 3, dtype=FP16)]),
    "logsumexp-outer": (lambda x: x.logsumexp(0), [meta(45, 6)]),
    "cross-entropy": (lambda x, t: F.cross_entropy(x, t, reduction="none"), [meta(6, 45), meta(6, dtype=torch.int64)]),
    "layer-norm": (lambda x, w, b: torch.native_layer_norm(x, [64], w, b, 1e-5), [meta(4, 64), meta(64), meta(64)]),
    "add-rms-norm": (add_rms_norm, [meta(2, 3, 50, dtype=BF16), meta(2, 3, 50, dtype=BF16), meta(50, dtype=BF16)]),
    "group-norm": (lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)), [meta(2, 6, 5, 5), meta(6), meta(6)]),
    "group-norm-nhwc": (lambda x, w: F.group_norm(x, 2, w), [channels_last(2, 8, 3, 6), meta(8)]),
    "instance-norm": (lambda x, w: F.instance_norm(x, weight=w), [meta(2, 3, 7, 7), meta(3)]),
    "batch-norm": (batch_norm, [meta(5, 3, 4, 5), *(meta(3) for _ in range(4))]),
    "l2-of-everything": (lambda x: x / x.norm(), [meta(9, 31)]),
    "normalize": (lambda x: F.normalize(x), [meta(2, 40, 4)]),
    "norm-then-softmax": (lambda x: spelled_out_norm(x).softmax(-1), [meta(2, 37)]),
    "softmax-gradient": (softmax_gradient, [meta(6, 48), meta(48, 6).T]),
    "broadcast-row": (lambda x, y: x.expand(4, 40).sum(1, keepdim=True) * y, [meta(4, 1), meta(4, 40)]),
}


def first_region(function, *tensors):
    reducer = next(filter(None, map(Reducer.of, trace(function, *tensors).graph.nodes)))
    return Region(tuple(around(reducer)), Tf32.NONE)


def small_tiling(form, reduction, rows=4, cols=16, steps=2):
    rows = min(rows, next_power_of_2(reduction.rows))
    return {
        "resident": Tiling("resident", rows, next_power_of_2(reduction.cols), 1),
        "looped": Tiling("looped", rows, cols, 2, cdiv(reduction.cols, cols), stages=steps),
        "split": Tiling("split", rows, cols, 2, steps),
        "relay": Tiling("relay", rows, cols * steps, 2),
    }[form]


def kernel(region, tiling, card=TWO_SMS):
    return Candidate(str(tiling), "kernel", render(describe(region.nodes), tiling, card))


def assert_accepted(region, tiling, device, card=TWO_SMS):
    problem = replace(region.problem, source=region.problem.source.replace("'meta'", repr(device)))
    found = interpreter.check(problem, kernel(region, tiling, card), device)
    assert found.fault is None, f"{problem.title}, {problem.inputs}, {tiling}: {found.fault}"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_values(case, form, device):
    function, tensors = CASES[case]
    region = first_region(function, *tensors)
    assert_accepted(region, small_tiling(form, describe(region.nodes)), device)


def random_layout(rng, shape, dtype):
    """Permuted, with gaps, and at times off its alignment."""
    order = rng.sample(range(len(shape)), len(shape))
    strides, step = [0] * len(shape), rng.choice([1, 1, 1, 2])
    for dim in order:
        strides[dim] = step
        step *= shape[dim] + rng.choice([0, 0, 1])
    return meta(step + 1, dtype=dtype).as_strided(shape, strides, rng.choice([0, 1]))


STATISTICS = [
    lambda x, dims: x - x.amax(dims, keepdim=True),
    lambda x, dims: x - x.amin(dims, keepdim=True),
    lambda x, dims: x / x.abs().sum(dims, keepdim=True),
    lambda x, dims: x - x.logsumexp(dims, keepdim=True),
    lambda x, dims: x * (x.var(dims, keepdim=True) + 0.1).rsqrt(),
    lambda x, dims: x - x.mean(dims, keepdim=True) * x.square().mean(dims, keepdim=True),
    spelled_out_norm,
]


@pytest.mark.parametrize("seed", range(28))
def test_random_shapes_strides_and_epilogues(seed, device):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 5]) for _ in range(rng.randint(0, 2))]
    shape.insert(long := rng.randint(0, len(shape)), rng.randint(17, 40))
    dims = sorted({long, *(dim for dim in range(len(shape)) if rng.random() < 0.4)})
    dtype, epilogue = rng.choice([FP32, FP32, FP16, BF16]), rng.choice([torch.relu, torch.tanh, torch.neg])
    sides = [[size if rng.random() < 0.6 else 1 for size in shape] for _ in range(2)]

    def function(x, before, after):
        y = STATISTICS[seed % len(STATISTICS)](x + before, dims)
        return y, epilogue(y) * after

    region = first_region(function, *(random_layout(rng, each, dtype) for each in (shape, *sides)))
    sizes = rng.choice([1, 2, 8]), rng.choice([8, 16]), rng.choice([1, 2])
    assert len(region.outputs) == 2
    assert_accepted(region, small_tiling(FORMS[seed % len(FORMS)], describe(region.nodes), *sizes), device)


@pytest.mark.parametrize("form", FORMS)
def test_rows_with_infinities_nan_and_large_values(form, device):
    x = torch.randn(6, 40) * 3
    x[0, :35], x[1], x[2, 7], x[3, 33] = -math.inf, -math.inf, math.inf, math.nan
    x[4] += 1e4
    x[5] -= 1e4
    for function in (lambda x: x.softmax(1), lambda x: x.logsumexp(1), lambda x: x - x.min(1, keepdim=True).values):
        region = first_region(function, x.to("meta"))
        (result,) = interpreter.run(kernel(region, small_tiling(form, describe(region.nodes))), [x], device)
        torch.testing.assert_close(result, function(x), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", FORMS)
def test_a_large_mean_does_not_swamp_the_variance(form, device):
    x = torch.randn(2, 200) + 1000
    region = first_region(lambda x: x.var(1), x)
    (result,) = interpreter.run(kernel(region, small_tiling(form, describe(region.nodes))), [x], device)
    torch.testing.assert_close(result.double(), x.double().var(1), rtol=1e-4, atol=0)


def test_more_parts_than_one_step_of_the_merge_takes(device):
    region = first_region(lambda x: x - x.std(0), meta(11, 256))
    assert_accepted(region, Tiling("split", 256, 2, 4), device)


def test_a_target_out_of_range_gives_nan_and_an_ignored_one_zero(device):
    function, tensors = CASES["cross-entropy"]
    region = first_region(function, *tensors)
    x, target = torch.randn(6, 45), torch.tensor([44, -100, 45, -1, 1 << 40, 0])
    candidate = kernel(region, small_tiling("looped", describe(region.nodes)))
    (loss,) = interpreter.run(candidate, [x, target], device)
    assert loss[2:5].isnan().all()
    torch.testing.assert_close(loss[[0, 1, 5]], function(x[[0, 1, 5]], target[[0, 1, 5]]))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 1000), (512, 30000), (96, 400_000), (3, 9_000_001), (64, 3000, 96)], ids=str)
@pytest.mark.parametrize("function", [lambda x: x.softmax(1), lambda x: spelled_out_norm(x, 1)], ids=["max", "mean"])
def test_proposed_kernels_are_right_and_repeat_bit_for_bit(function, shape):
    region, card = first_region(function, meta(*shape)), Card.of(torch.device("cuda"))
    x = torch.randn(shape, device="cuda")
    for tiling in tilings(describe(region.nodes), card):
        assert_accepted(region, tiling, "cuda", card)
        forward = kernel(region, tiling, card).load()
        (first,) = forward(x)
        assert all(torch.equal(first, forward(x)[0]) for _ in range(20)), tiling


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**19 + 3, 4096), (2**12 + 1, 2**19), (1, 2**31 + 4096)], ids=str)
@whole_card()
def test_more_than_two_to_the_31_elements(shape):
    def function(x):
        return x - x.amax(1, keepdim=True)

    region, card = first_region(function, meta(*shape, dtype=FP16)), Card.of(torch.device("cuda"))
    x = torch.randn(shape, dtype=FP16, device="cuda")
    x[-1, -1] = 9
    expected = function(x)
    for tiling in tilings(describe(region.nodes), card):
        assert torch.equal(kernel(region, tiling, card).load()(x)[0], expected), tiling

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
from burnish.core.device import Card
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32

from support import interpreter
from support.graphs import CARDS, HOPPER, kernel, meta, trace
from support.plans import edited

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

# The interpreter takes a maximum element by element, so the portable tiles are small.
POINTERS = Tiling("tiled", 16, 16, 32, 4, 3)
SPLIT_K = Tiling("tiled", 16, 32, 32, 4, 3, splits=2, tma=True, overlap=True)
ONE_TILE = replace(POINTERS, block_n=64)
PERSISTENT = Tiling("persistent", 128, 32, 64, 8, 3, tma=True)
TILINGS = [POINTERS, SPLIT_K, ONE_TILE, PERSISTENT, replace(PERSISTENT, block_m=64, block_n=64, warps=4)]


def head_loss(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float().flatten(0, -2), target.flatten())


def token_losses(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float(), target, reduction="none")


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


def require(tiling, device):
    if tiling.form == "persistent" and device == "cpu":
        pytest.skip("Gluon has no interpreter")
    card = Card.of(torch.device(device)) if device == "cuda" else HOPPER
    if (tiling.tma and not card.has_tma) or (tiling.form == "persistent" and card.arch != 90):
        pytest.skip("this card does not run the form")
    return card


def assert_accepted(region, tiling, device):
    found = interpreter.check(region.problem, kernel(region, tiling, require(tiling, device)), device)
    assert found.fault is None, f"{region.problem.title}, {tiling}: {found.fault}"


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_values(case, dtype, tiling, device):
    function, tensors = CASES[case]
    assert_accepted(reducing_region(function, *tensors(dtype)), tiling, device)

"""Values of the matmul template: on the card if there is one, and the portable form in Triton's interpreter."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen.build import build
from burnish.codegen.matmul.space import tilings
from burnish.codegen.matmul.spec import describe
from burnish.codegen.matmul.tiling import Tiling
from burnish.judge.settings import allowing_tf32

from support import interpreter
from support.graphs import CARDS, HOPPER, kernel, matmul_region, meta
from support.matmul import assert_accepted, require
from support.whole_card import whole_card

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

POINTERS = Tiling("tiled", 64, 64, 32, 4, 3)
TMA = replace(POINTERS, tma=True)
PERSISTENT = Tiling("persistent", 128, 64, 64, 8, 3, tma=True)
TILINGS = [
    POINTERS,
    replace(POINTERS, splits=3, swap=True),
    TMA,
    replace(TMA, splits=2, overlap=True),
    PERSISTENT,
    replace(PERSISTENT, block_m=64, warps=4, block_k=32, splits=2, overlap=True),
]
STREAMING = [
    replace(TMA, stream=True, swap=True),
    replace(POINTERS, stream=True, splits=2),
    replace(PERSISTENT, stream=True),
]


def linear(x, weight, bias):
    return F.linear(x, weight, bias)


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def several_outputs(x, weight, residual, gain):
    hidden = F.linear(x, weight)
    return hidden, F.gelu(hidden * gain) + residual


def scaled_batches(a, b, c):
    return torch.baddbmm(c, a, b, beta=0.5, alpha=2.0).relu()


CASES = {
    "linear": (linear, lambda d: (meta(136, 168, dtype=d), meta(72, 168, dtype=d), meta(72, dtype=d))),
    "swiglu": (swiglu, lambda d: (meta(2, 40, 168, dtype=d), meta(88, 168, dtype=d), meta(88, 168, dtype=d))),
    "swiglu-transposed": (swiglu, lambda d: (meta(80, 168, dtype=d), *(meta(168, 88, dtype=d).T for _ in range(2)))),
    "several-outputs": (
        several_outputs,
        lambda d: (meta(3, 24, 168, dtype=d), meta(80, 168, dtype=d), meta(24, 80, dtype=d), meta(3, 1, 1, dtype=d)),
    ),
    "batches-transposed": (
        scaled_batches,
        lambda d: (meta(2, 168, 40, dtype=d).mT, meta(2, 168, 56, dtype=d), meta(2, 40, 1, dtype=d)),
    ),
    "broadcast-batch": (torch.bmm, lambda d: (meta(2, 40, 168, dtype=d), meta(168, 56, dtype=d).expand(2, -1, -1))),
}


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_values(case, dtype, tiling, device):
    function, tensors = CASES[case]
    assert_accepted(matmul_region(function, *tensors(dtype)), tiling, device)


@pytest.mark.parametrize("tiling", STREAMING, ids=str)
@pytest.mark.parametrize("case", ["linear", "swiglu", "batches-transposed"])
def test_values_when_split_in_registers(case, tiling, device):
    function, tensors = CASES[case]
    assert_accepted(matmul_region(function, *tensors(FP32)), tiling, device)


@pytest.mark.parametrize("seed", range(16))
def test_odd_sizes_and_strides_with_a_proposed_tiling(seed, device):
    draw = random.Random(seed)
    m, n, k = (draw.choice(sizes) for sizes in ([1, 2, 17, 100], [1, 7, 33, 300], [1, 5, 64, 129]))
    dtype = draw.choice([FP32, FP16, BF16])

    def matrix(rows, cols):
        return draw.choice(
            [
                meta(rows, cols, dtype=dtype),
                meta(cols, rows, dtype=dtype).T,
                meta(rows, cols + 3, dtype=dtype)[:, 3:],
                meta(2 * rows, 2 * cols, dtype=dtype)[::2, ::2],
                meta(1, cols, dtype=dtype).expand(rows, cols),
            ]
        )

    region = matmul_region(lambda a, b, c: torch.mm(a, b).tanh() * c, matrix(m, k), matrix(k, n), matrix(m, n))
    proposed = tilings(describe(region.nodes, False), require(POINTERS, device))
    assert_accepted(
        region, draw.choice([each for each in proposed if device == "cuda" or each.form == "tiled"]), device
    )


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [POINTERS, PERSISTENT, STREAMING[0]], ids=str)
def test_is_as_exact_as_tf32_where_that_is_allowed(tiling):
    function, tensors = CASES["linear"]
    with allowing_tf32(True):
        assert_accepted(matmul_region(function, *tensors(FP32), tf32=True), tiling, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
def test_persistent_programs_take_many_jobs(dtype):
    tensors = meta(3000, 328, dtype=dtype), meta(2504, 328, dtype=dtype), meta(2504, dtype=dtype)
    assert_accepted(matmul_region(linear, *tensors), PERSISTENT, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tiling"), [(BF16, POINTERS), (BF16, PERSISTENT), (FP32, PERSISTENT)], ids=str)
@whole_card()
def test_addresses_past_two_to_the_31(dtype, tiling):
    a, b = torch.randn(2**21 + 128, 64, dtype=dtype, device="cuda"), torch.randn(64, 1024, dtype=dtype, device="cuda")
    (result,) = kernel(matmul_region(torch.mm, a, b), tiling, require(tiling, "cuda")).load()(a, b)
    torch.testing.assert_close(result[-256:], a[-256:] @ b, atol=1e-4, rtol=1e-2)


def _octaves(*shape, span):
    return torch.empty(shape).uniform_(-span, span).round().exp2()


def _opposed_columns():
    """Every term counts as much as every other, though a row spans 2^80."""
    factors = _octaves(256, span=40)
    return torch.randn(48, 256) * factors, torch.randn(256, 40) / factors[:, None]


def _outlier_that_meets_zeros():
    a, b = torch.randn(48, 256), torch.randn(256, 40)
    a[::5, 0], b[0, ::2] = 1e14, 0
    return a, b


HARD = {
    "long-k": lambda: (torch.rand(16, 16384), torch.rand(16384, 16)),
    "uneven-rows": lambda: (
        torch.randn(48, 256) * _octaves(48, 1, span=55),
        torch.randn(256, 40) * _octaves(40, span=55),
    ),
    "opposed-columns": _opposed_columns,
    "outlier-that-meets-zeros": _outlier_that_meets_zeros,
    "identity": lambda: (torch.randn(48, 64) * _octaves(48, 64, span=50), torch.eye(64)),
    "huge-times-tiny": lambda: (torch.randn(48, 64) * 1e36, torch.randn(64, 40) * 1e-36),
    "subnormal": lambda: (torch.randn(48, 64) * 1e-41, torch.randn(64, 40) * 1e20),
}
SPLIT_TILINGS = [replace(TMA, block_k=64), replace(POINTERS, splits=2), PERSISTENT, *STREAMING]


@pytest.mark.parametrize("tiling", SPLIT_TILINGS, ids=str)
@pytest.mark.parametrize("case", HARD)
def test_float32_split_holds_element_by_element(case, tiling, device):
    a, b = HARD[case]()
    (result,) = interpreter.run(kernel(matmul_region(torch.mm, a, b), tiling, require(tiling, device)), [a, b], device)
    exact, magnitude = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    assert ((result - exact).abs() / magnitude).max() < 2**-19


@pytest.mark.parametrize("tiling", SPLIT_TILINGS, ids=str)
def test_float32_split_gives_ieee_infinities_and_nans(tiling, device):
    a, b = torch.randn(48, 64), torch.randn(64, 40)
    a[3, 5], a[7, 1], a[7, 2], a[40, 0], b[5, 9], b[60, 20] = torch.inf, torch.inf, -torch.inf, torch.nan, 0, -torch.inf
    (result,) = interpreter.run(kernel(matmul_region(torch.mm, a, b), tiling, require(tiling, device)), [a, b], device)
    torch.testing.assert_close(result, (a.double() @ b.double()).float(), equal_nan=True, atol=1e-5, rtol=1e-5)


def test_the_hard_cases_need_the_repair():
    a, b = _opposed_columns()
    candidate = kernel(matmul_region(torch.mm, a, b), TMA)
    unrepaired = replace(
        candidate,
        source=candidate.source.replace("if any_doubt(doubt_ptr, first", "if 0 and any_doubt(doubt_ptr, first"),
    )
    (result,) = interpreter.run(unrepaired, [a, b])
    assert (result - a @ b).norm() > 0.1 * (a @ b).norm()


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
@pytest.mark.parametrize(("rows", "dtype"), [(2048, BF16), (8, BF16), (2048, FP32)], ids=str)
def test_a_first_choice_compiles_for_and_fits_each_card(card, rows, dtype):
    region = matmul_region(swiglu, *(meta(count, 2048, dtype=dtype) for count in (rows, 4096, 4096)))
    objections = []
    for tiling in tilings(describe(region.nodes, False), card)[:3]:
        binaries = build(kernel(region, tiling, card), region.problem.inputs, card.arch)
        if not (found := [objection for binary in binaries if (objection := binary.objection(card))]):
            return
        objections += found
    pytest.fail(str(objections))


@pytest.mark.parametrize("case", CASES)
def test_the_persistent_form_compiles_without_spills(case):
    function, tensors = CASES[case]
    region = matmul_region(function, *tensors(FP32))
    binaries = build(kernel(region, PERSISTENT), region.problem.inputs, HOPPER.arch)
    assert [binary.name for binary in binaries][-2:] == ["matmul_persistent", "repair"]
    assert [binary.objection(HOPPER) for binary in binaries] == [None] * len(binaries)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "dtype"), [(200, BF16), (24, BF16), (24, FP32)], ids=str)
def test_a_sample_of_all_proposed_tilings(rows, dtype):
    region = matmul_region(swiglu, *(meta(count, 1096, dtype=dtype) for count in (rows, 840, 840)))
    for tiling in random.Random(0).sample(tilings(describe(region.nodes, False), require(POINTERS, "cuda")), 8):
        assert_accepted(region, tiling, "cuda")

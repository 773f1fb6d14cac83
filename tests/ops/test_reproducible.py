import copy
import ctypes
import ctypes.util
import hashlib

import numpy as np
import pytest
import torch
from torch import nn

import burnish
from burnish.nn import ReproducibleLinear, make_reproducible
from burnish.ops import reproducible_linear, tensor_core_matmul
from burnish.ops.reproducible_linear.reference import fused_multiply_add

from support import exact, interpreter
from support.exact import awkward_layer, same_bits

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
DTYPES = [(FP32, FP32), (BF16, BF16), (FP16, FP16), (FP32, BF16), (FP16, BF16)]
MODES = ["ieee", "tensor_core"]

fmaf = ctypes.CDLL(ctypes.util.find_library("m")).fmaf
fmaf.argtypes, fmaf.restype = [ctypes.c_float] * 3, ctypes.c_float


def as_documented(x, weight, bias):
    chains = [0.0] * 32
    for k, (left, right) in enumerate(zip(x, weight, strict=True)):
        chains[k // 8 % 32] = fmaf(left, right, chains[k // 8 % 32])
    for apart in (16, 8, 4, 2, 1):
        chains = [fmaf(chains[i], 1, chains[i + apart]) for i in range(apart)]
    return fmaf(fmaf(chains[0], 1, 0), 1, bias)


@pytest.mark.parametrize(("dtype", "weights"), DTYPES)
@pytest.mark.parametrize("depth", [3, 41, 530])
def test_the_order_is_the_documented_one(dtype, weights, depth):
    x, weight, bias = awkward_layer(6, 3, depth, dtype, weights)
    columns = list(zip(weight.tolist(), bias.tolist(), strict=True))
    expected = torch.tensor([[as_documented(row, *column) for column in columns] for row in x.tolist()]).to(dtype)
    found = reproducible_linear(x, weight, bias)
    assert torch.equal(found.isnan(), expected.isnan())
    assert same_bits(found[~found.isnan()], expected[~found.isnan()])
    assert same_bits(reproducible_linear(x[4:], weight, bias), found[4:])  # which bf16 sums in the quicker way


def test_a_bf16_product_beyond_float32s_range_is_not_rounded_early():
    x = torch.tensor([2.0**63, -(2.0**64)], dtype=BF16)
    assert reproducible_linear(x, torch.full((1, 2), 2.0**64, dtype=BF16)).item() == -(2.0**127)


def test_the_order_never_changes(device):
    """Users have stored results of it."""
    x, weight = (torch.arange(7000) * 7919 % 10007 - 5003).double().div(997).float().view(7, 1000).split([3, 4])
    found = reproducible_linear(x.to(device), weight.to(device), x[0, :4].to(device)).cpu().numpy()
    assert hashlib.sha256(found.tobytes()).hexdigest()[:16] == "d5f423c351968167"


def test_the_emulated_fma_rounds_once():
    """Products just off half of the addend's last place, normal and subnormal, and then any bits."""
    near = 1 + torch.arange(1, 200) * 2.0**-23
    a, b = torch.cat([near * 2**-24, -near * 2**-24, near * 2**-75]), torch.cat([2 - near] * 2 + [(2 - near) * 2**-75])
    c = torch.cat([near, near, torch.arange(1, 200) * 2.0**-149 + 2.0**-127])
    assert ((a.double() * b + c).float() != fused_multiply_add(a, b, c)).sum() > 200
    drawn = torch.randint(-(2**31), 2**31, (3, 5000), dtype=torch.int32).view(FP32)
    a, b, c = torch.cat([torch.stack([a, b, c]), drawn, torch.tensor([[torch.inf], [1], [1]])], 1)
    expected = list(map(fmaf, a.tolist(), b.tolist(), c.tolist()))
    np.testing.assert_array_equal(fused_multiply_add(a, b, c).numpy(), np.float32(expected))


@pytest.mark.parametrize(
    ("sizes", "dtype", "weights", "names"),
    [
        ((5, 9, 1800), FP32, FP32, ["ieee_1x8", "ieee_8x16"]),
        ((17, 33, 1100), BF16, BF16, ["ieee_16x32"]),
        ((33, 5, 523), FP32, FP16, ["ieee_32x32"]),
    ],
)
def test_ieee_kernels_have_the_cpus_bits(sizes, dtype, weights, names, device):
    assert interpreter.call(exact.ieee_kernels_unlike_the_cpu, sizes, dtype, weights, names, device=device) == []


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "weights"), DTYPES)
def test_every_ieee_kernel_has_the_cpus_bits_at_a_models_depth(dtype, weights):
    assert exact.ieee_kernels_unlike_the_cpu((37, 1030, 4104), dtype, weights, [], "cuda") == []


@pytest.mark.parametrize("is_short", [False, True])
def test_ieee_gradients_have_the_cpus_bits(is_short, device):
    sizes = (43, 64, 72) if is_short else (300, 520, 700) if device == "cuda" else (4, 4, 19)
    assert interpreter.call(exact.ieee_gradients_are_the_cpus, sizes, device=device) == [True] * 4


def test_a_transposed_operand_is_copied_whole(device):
    assert interpreter.call(exact.a_transpose_is_copied, device=device)


@pytest.mark.parametrize(("dtype", "weights"), [(FP16, FP16), (FP32, BF16)])
def test_tensor_core_kernels_agree(dtype, weights, device):
    found = interpreter.call(exact.tensor_core_kernels_are_invariant, dtype, weights, device=device)
    assert found and all(found)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_a_row_has_the_same_bits_in_any_batch(mode, dtype, device):
    rows, columns, depth = (2100, 2048, 4096) if device == "cuda" else (70, 260, 72)
    x, weight, grad = (
        torch.randn(each).to(device, dtype) for each in ((rows, depth), (columns, depth), (rows, columns))
    )

    def run(some):
        part = x[some].requires_grad_()
        out = reproducible_linear(part, weight, weight[:, 0], mode)
        return out, torch.autograd.grad(out, part, grad[some])[0]

    whole = run(torch.arange(rows))
    for count in (1, 3, 8, 16, 17, rows // 2):
        some = torch.randperm(rows)[:count]
        assert all(same_bits(part, each[some]) for part, each in zip(run(some), whole, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_the_tensor_core_mode_is_what_the_model_of_the_card_predicts(dtype):
    x, weight = torch.randn(2, 300, 4096, device="cuda", dtype=dtype)
    expected = tensor_core_matmul(x, weight.T, arithmetic=burnish.ops.probe_tensor_cores(dtype)).to(dtype)
    assert same_bits(reproducible_linear(x, weight, mode="tensor_core"), expected)


@pytest.mark.parametrize("dtype", [FP32, torch.float64])
def test_values_and_gradients_are_those_of_a_linear_layer(dtype):
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2, 5, 19), (7, 19), (7,))]
    ours, theirs, grad = reproducible_linear(*tensors), nn.functional.linear(*tensors), torch.randn(2, 5, 7).to(dtype)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, tensors, grad), torch.autograd.grad(theirs, tensors, grad))


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((torch.ones(3), torch.ones(2, 4)), r"x has shape \[3\]"),
        ((torch.ones(()), torch.ones(2, 1)), r"x has shape \[\]"),
        ((torch.ones(3), torch.ones(3)), "weight has shape"),
        ((torch.ones(3), torch.ones(2, 3), torch.ones(3)), "bias has shape"),
        ((torch.ones(3).double(), torch.ones(2, 3)), "fp64"),
        ((torch.ones(3), torch.ones(2, 3).int()), "int32"),
        ((torch.ones(3), torch.ones(2, 3), None, "fast"), "mode is 'fast'"),
    ],
)
def test_bad_arguments_are_named(args, words):
    with pytest.raises(burnish.BurnishError, match=words):
        reproducible_linear(*args)


def test_a_model_is_switched_over_with_its_parameters(device):
    model = nn.Sequential(nn.Linear(300, 9), nn.ReLU(), nn.Linear(9, 9, bias=False), nn.Linear(9, 2)).to(device)
    original, parameters, x = copy.deepcopy(model), list(model.parameters()), torch.randn(20, 300, device=device)
    assert make_reproducible(model, "tensor_core", skip=["3"]) is model and type(model[3]) is nn.Linear
    make_reproducible(model)
    assert [model[at].mode for at in (0, 2, 3)] == ["ieee"] * 3
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == list(original.state_dict())
    assert same_bits(model(x)[7], copy.deepcopy(model).cpu()(x[7].cpu()))
    for each in (model, original):
        each(x).square().sum().backward()
    torch.testing.assert_close(*([each.grad for each in one.parameters()] for one in (model, original)))


def test_the_layer_follows_autocast():
    with torch.autocast("cpu"):
        assert ReproducibleLinear(8, 3)(torch.ones(8)).dtype is BF16


def hooked():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    "make",
    [hooked, lambda: nn.MultiheadAttention(4, 2), lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))],
)
def test_a_layer_that_cannot_be_replaced_is_an_error_unless_skipped(make):
    model = nn.Sequential(nn.Linear(2, 2), make())
    with pytest.raises(burnish.BurnishError, match=r"1: .* Name it in skip"):
        make_reproducible(model)
    assert type(model[0]) is nn.Linear
    assert type(make_reproducible(model, skip=["1"])[0]) is ReproducibleLinear
    with pytest.raises(burnish.BurnishError, match="nothing would change"):
        make_reproducible(model, skip=["0", "1"])

"""Every op of the translator, as the epilogue of a product with the identity."""

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen.build import build
from burnish.codegen.matmul.tiling import Tiling

from support import interpreter
from support.graphs import kernel, matmul_region

UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor lgamma log log10 log1p "
    "log2 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc isnan isinf nan_to_num"
)
ACTIVATIONS = [F.silu, F.gelu, F.mish, F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid, F.elu, F.softplus, F.relu6]

GROUPS = {
    "unary": lambda y, z: [getattr(torch, name)(y) for name in UNARY.split()],
    "activations": lambda y, z: [*(each(y) for each in ACTIVATIONS), F.gelu(y, approximate="tanh"), F.logsigmoid(y)],
    "binary": lambda y, z: [
        *(
            each(y, z)
            for each in (torch.add, torch.div, torch.maximum, torch.minimum, torch.atan2, torch.fmod, torch.pow)
        ),
        *(y**power for power in (3, 0.5, -2, 1.7)),
        torch.sub(y, z, alpha=-2),
        2**y,
        1 - y,
        y.clamp(z, z + 1),
        y.clamp(min=-float("inf"), max=1e38),
    ],
    "logic": lambda y, z: [
        (y > z) & ~(y >= 1),
        torch.logical_xor(y < 0, y != z) | (y == 0),
        torch.logical_and(y, z <= 0),
        torch.where(y > 0, y, z),
        y.masked_fill(z > 0, -float("inf")),
        y * (z > 0),
    ],
    "casts": lambda y, z: [
        y.half().float(),
        (y * 4).int() + 3,
        (y * 4).long() * 0.5,
        y.bool(),
        (y.int() > 0.5).float(),
    ],
}


@pytest.mark.parametrize("group", GROUPS)
def test_ops_match_pytorch(group, device):
    x, identity, z = (torch.randn(32, 32) * 64).round() / 32, torch.eye(32), torch.randn(32, 32)
    region = matmul_region(lambda x, identity, z: GROUPS[group](x @ identity, z), x, identity, z)
    assert len(region.outputs) >= len(GROUPS[group](x, z)), "an op was not translated"
    candidate = kernel(region, Tiling("tiled", 32, 32, 32, 4, 3))
    inputs = [x, identity, *(_side_input(spec) for spec in region.problem.inputs[2:])]
    results = interpreter.run(candidate, inputs, device)
    torch.testing.assert_close(results, list(region.problem.load()(*inputs)), equal_nan=True, rtol=1e-5, atol=1e-6)
    if device == "cpu":  # the interpreter does not show that the lines compile
        assert build(candidate, region.problem.inputs, 90)


def _side_input(spec):
    values = torch.randn(spec.shape)
    return values > 0 if spec.dtype is torch.bool else values.to(spec.dtype)


def test_the_error_function_of_half_precision_is_finer_than_float16(device):
    sizes = torch.cat([torch.logspace(-30, 30, 1021), torch.linspace(0, 5, 1025), torch.tensor([torch.inf, torch.nan])])
    z, zeros = torch.cat([sizes, -sizes]).view(64, 64), torch.zeros(64, 64).half()
    region = matmul_region(lambda x, w, z: torch.erf((x @ w).float() + z), zeros, zeros.clone(), z)
    candidate = kernel(region, Tiling("tiled", 32, 32, 32, 4, 3))
    assert "libdevice.erf" not in candidate.source
    (found,) = interpreter.run(candidate, [zeros, zeros, z], device)
    torch.testing.assert_close(found, z.erf(), equal_nan=True, rtol=6e-5, atol=0)

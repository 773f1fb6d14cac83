"""`burnish.check` on objects."""

import copy
import json
import random

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

import burnish


def check(*args, **options):
    return burnish.check(*args, baseline=options.pop("baseline", "eager"), **options)


@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256})], key=["count"])
@triton.jit
def double(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, 2 * tl.load(x_ptr + index, index < count), index < count)


def doubled(x):
    out = torch.empty_like(x)
    double[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out


def test_an_acceptance_has_its_figures(device):
    found = check(
        lambda x, *, scale: x * scale, lambda x, *, scale: scale * x, (torch.rand(999, device=device),), {"scale": 2.0}
    )
    assert found and found.accepted is True and found.repeatable and found.error <= found.eager_error * 4
    assert found.interval[0] <= found.speedup <= found.interval[1] and found.baseline.name == "eager"
    assert 0 < found.floor_fraction == found.floor_ms / found.ms
    assert "a timed call" in found.checked and "Accepted" in str(found)
    assert json.loads(json.dumps(found.to_dict()))["accepted"] is True


def test_a_triton_kernel_of_the_caller_s(device):
    found = check(lambda x: 2 * x, doubled, (torch.rand(1000, device=device),))
    (kernel,) = found.kernels
    assert found and kernel.name == "double" and kernel.own and (found.speedup is None) == (device == "cpu")


def test_the_caller_s_state_is_left_alone(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1)).to(device)
    x = torch.rand(16, 8, device=device)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    stream = random.getstate()
    assert check(model, copy.deepcopy(model), (x,))
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert model.training and torch.is_grad_enabled() and random.getstate() == stream


def test_a_function_may_use_the_reference_s_weights():
    model = nn.Linear(16, 8)
    frozen = model.weight.detach().clone()
    assert check(model, lambda x: x @ model.weight.T + model.bias, (torch.rand(4, 16),))
    assert "other weights" in check(model, lambda x: x @ frozen.T + model.bias, (torch.rand(4, 16),)).reason


def test_a_module_with_other_initial_values_gets_the_reference_s():
    found = check(nn.Linear(16, 8), nn.Linear(16, 8), (torch.rand(4, 16),))
    assert found and "other values for weight, bias" in found.notes[0]


def test_weights_may_be_joined_or_look_alike():
    class Apart(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(16, 8, bias=False), nn.Linear(16, 8, bias=False)
            self.norm, self.scale = nn.RMSNorm(8, eps=1e-5), nn.Parameter(torch.ones(8))

        def forward(self, x):
            return self.norm(self.gate(x) + self.up(x) * self.scale)

    class Joined(nn.Module):
        def __init__(self, apart):
            super().__init__()
            self.both = nn.Parameter(torch.cat([apart.gate.weight, apart.up.weight]).detach())
            self.gamma, self.factor = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))

        def forward(self, x):
            gate, up = (x @ self.both.T).chunk(2, -1)
            return nn.functional.rms_norm(gate + up * self.factor, (8,), self.gamma, 1e-5)

    apart = Apart()
    assert (found := check(apart, Joined(apart), (torch.rand(4, 16),), backward=True)), found


def test_state_must_be_carried_as_the_reference_carries_it():
    class Running(nn.Module):
        def __init__(self, remembers):
            super().__init__()
            self.total, self.remembers = torch.zeros(64), remembers

        def forward(self, x):
            total = self.total + x
            self.total = total if self.remembers else self.total
            return total * 2

    assert (found := check(Running(True), Running(True), (torch.rand(64),))), found
    assert "second call" in check(Running(True), Running(False), (torch.rand(64),)).reason


def test_backward_checks_gradients(device):
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, is_right):
            ctx.save_for_backward(x)
            ctx.is_right = is_right
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return gradient * x.sigmoid() * (1 + ctx.is_right * x * (-x).sigmoid()), None

    args = (torch.randn(8, 64, device=device),)
    assert (found := check(nn.SiLU(), lambda x: Swish.apply(x, True), args, backward=True)), found
    assert check(nn.SiLU(), lambda x: Swish.apply(x, False), args)
    assert "gradient of input 0" in check(nn.SiLU(), lambda x: Swish.apply(x, False), args, backward=True).reason


def test_backward_checks_the_gradients_of_weights():
    class Detached(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias.detach())

    assert "gradient of bias" in check(nn.Linear(8, 8), Detached(8, 8), (torch.rand(4, 8),), backward=True).reason


def test_the_compiled_baselines(device):
    found = check(nn.GELU(), nn.GELU(), (torch.rand(64, 64, device=device),), baseline="all")
    timed = {side.name: side.ms for side in found.baselines if not side.rejected}
    assert {"eager", "torch.compile", "torch.compile max-autotune"} <= timed.keys(), found
    assert found.baseline.ms == min(timed.values()) and len(timed) == (5 if device == "cuda" else 3)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.relu, 3, (torch.ones(2),)), {}, "two modules or functions"),
        ((torch.relu, torch.relu), {}, "must be a tuple"),
        ((torch.relu, torch.relu, (torch.ones(2),)), {"baseline": "fast"}, "Unknown baseline"),
        ((torch.relu, torch.relu, (torch.ones(2),)), {"timeout": 0}, "positive number of seconds"),
        ((torch.mm, torch.mm, (torch.ones(2),)), {}, "reference fails on its own inputs"),
        (("no.py", "such.py"), {}, "no.py does not exist"),
        ((torch.relu, lambda x, lines=(each for each in ()): x, (torch.ones(2),)), {}, "cannot be sent"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(burnish.BurnishError, match=message):
        check(*arguments, **options)

"""The whole-model check of a loss, where eager's error in one call is luck."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from burnish.judge.model_checks import check_models
from burnish.judge.tolerance import FEW, SAMPLES, Nearby, compare
from burnish.judge.workload import Workload

USUAL_ERROR = 1.3e-4  # of `Loss` in bf16: the root mean square over 200 seeds


def on_another_grid(layer, x):
    """Rounded to bf16 once, as eager's result is."""
    return (F.linear(x.float(), layer.weight.float(), layer.bias.float()) * 1.37).bfloat16().float() / 1.37


class Loss(nn.Linear):
    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x).float(), labels)

    def rounded_otherwise(self, x, labels):
        return F.cross_entropy(on_another_grid(self, x), labels)

    def exact(self, x, labels):
        return F.cross_entropy(F.linear(x.double(), self.weight.double(), self.bias.double()), labels).float()


class Gained(nn.Module):
    """The gain's gradient is one float32 number, summed from bf16 products."""

    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(32, 16).bfloat16(), nn.Parameter(torch.tensor(1.0))

    def forward(self, x, labels):
        return F.cross_entropy(self.layer(x).float() * self.gain, labels)

    def rounded_otherwise(self, x, labels):
        return F.cross_entropy(on_another_grid(self.layer, x) * self.gain, labels)


class Masked(nn.Linear):
    def forward(self, x, mask, labels, scale=32**-0.5):
        q, k, v = super().forward(x).chunk(3, -1)
        weights = (q @ k.mT * scale + (1 - mask[:, None]) * -10000).softmax(-1)
        return F.cross_entropy((weights @ v)[:, 0].float(), labels)


class Fitted(nn.Linear):
    def forward(self, x, targets):
        return F.mse_loss(super().forward(x).float(), targets.float())


def arguments():
    return torch.randn(64, 32).bfloat16(), torch.randint(16, (64,))


def fault_of(model, args, stand_in, train=False, **options):
    with torch.no_grad(), Workload(model, args, {}, train) as workload:
        return check_models(workload, {"": stand_in}, **options).comparisons[""].fault


@pytest.mark.parametrize("seed", range(12))
def test_a_loss_as_exact_as_eagers_passes_and_one_six_times_as_far_off_on_one_call_fails(seed):
    torch.manual_seed(seed)
    model, args = Loss(32, 16).bfloat16(), arguments()
    weight = model.weight.detach().clone()

    def shifted(x, labels):
        return model.exact(x, labels) + 6 * USUAL_ERROR * (x is args[0] and torch.equal(model.weight, weight))

    assert fault_of(model, args, model.rounded_otherwise) is None
    assert "relative error" in fault_of(model, args, shifted)
    assert torch.equal(model.weight, weight)


@pytest.mark.parametrize("seed", range(8))
def test_a_gradient_of_one_number_is_judged_likewise(seed):
    torch.manual_seed(seed)
    model, args = Gained(), arguments()

    def skewed(x, labels):
        return model(x, labels) + 0.01 * (model.gain - model.gain.detach())

    assert fault_of(model, args, model.rounded_otherwise, train=True) is None
    assert "relative error" in fault_of(model, args, skewed, train=True)


def test_a_yardstick_with_frozen_weights_is_not_taken_for_inexact():
    model, args = Loss(32, 16).bfloat16(), arguments()
    frozen = Loss(32, 16).bfloat16()
    frozen.load_state_dict(model.state_dict())
    assert fault_of(model, args, lambda *args: model.exact(*args) + 6 * USUAL_ERROR, eager=frozen, frozen=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_mask_of_floats_does_not_excuse_a_wrong_scale(seed):
    torch.manual_seed(seed)
    model, mask = Masked(32, 96).bfloat16(), (torch.arange(64) < 48).expand(8, 64).bfloat16()
    args = torch.randn(8, 64, 32).bfloat16(), mask, torch.randint(32, (8,))
    assert "relative error" in fault_of(model, args, partial(model, scale=1.25 * 32**-0.5))


@pytest.mark.parametrize(("dtype", "residual", "error"), [(torch.float16, 1e-2, 0.01), (torch.float32, 1e-3, 1e-4)])
def test_a_loss_near_zero_is_not_held_to_the_errors_of_larger_ones(dtype, residual, error):
    torch.manual_seed(0)
    model, x = Fitted(32, 8).to(dtype).requires_grad_(False), torch.randn(64, 32).to(dtype)
    fit = F.linear(x, model.weight, model.bias)
    args = x, fit + residual * fit.std() * torch.randn_like(fit)
    shift = error * model(*args)
    assert "relative error" in fault_of(model, args, lambda *args: model(*args) + shift)


def others(distance, size=1.0):
    return [Nearby(distance, size)] * (SAMPLES - 1)


@pytest.mark.parametrize(
    ("count", "eager_error", "nearby", "error", "passes"),
    [
        (1, 0, others(1e-4), 3.8e-4, True),
        (1, 0, others(1e-4), 4.0e-4, False),
        (1, 3e-4, others(1e-4), 6e-4, False),  # eager's bad luck excuses nothing
        (1, 5e-3, others(1e-5), 5e-3, True),  # but its own result, with a flipped route
        (1, 1e-4, [*others(1e-4)[1:], Nearby(5e-3, 1)], 5.5e-4, True),
        (1, 1e-4, [*others(1e-4)[1:], Nearby(5e-3, 1)], 5.7e-4, False),
        (1, 1e-5, others(1e-4, size=1.9), 1e-4, True),
        (1, 1e-5, others(1e-4, size=2.1), 1e-4, False),
        (1, 1e-5, others(0.5), 1e-4, False),
        (1, 1e-5, others(math.nan), 1e-4, False),
        (FEW, 1e-5, others(1e-4), 1e-4, False),
    ],
)
def test_the_limit_is_four_times_eagers_usual_error(count, eager_error, nearby, error, passes):
    exact = torch.ones(count, dtype=torch.float64)
    result, eager = (exact + error).float(), (exact + eager_error).float()
    found = compare([result], [eager], [exact], strict=False, nearby=lambda _: nearby)
    assert (found.fault is None) == passes

"""Frozen weights, lossy precisions, and the user's veto."""

import pytest
import torch
from torch import nn

import burnish
from burnish.compiler.dropin import dropin, plain_forward
from burnish.compiler.permissions import Permissions
from burnish.judge.model_checks import check_models
from burnish.judge.workload import Workload

from support.models import flops, optimize, pooled


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def distance(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


def sides(report):
    return {side["name"]: side for side in report["sides"]}


class Composed(nn.Module):
    """Its time goes into a product of two weights."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Parameter(torch.randn(1024, 1024) / 32) for _ in range(2))

    def forward(self, x):
        return x @ (self.left @ self.right).relu()


def test_frozen_weights_are_folded_on_every_compiled_side(tmp_path):
    model, x = Composed(), torch.randn(4, 1024)
    fast, report = optimize(model, (x,), freeze=True)
    assert report["frozen"] and report["baseline"]["name"] == "torch.compile"
    burnish.save(fast, tmp_path)
    for each in (fast, burnish.load(tmp_path, model)):
        torch.testing.assert_close(each(x), model(x))
        assert flops(each, x) < flops(model, x) / 100
    assert not torch._inductor.config.freezing and "frozen weights" in str(burnish.explain(fast))


def test_a_plan_applies_to_frozen_weights():
    model, x = pooled()
    fast, report = optimize(model, (x,), freeze=True)
    assert report["status"] == "improved" and report["frozen"]
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize(("precision", "least", "most"), [("bf16", 1e-3, 1e-2), ("fp8", 1e-2, 1e-1)])
def test_a_lossy_precision_is_given_to_the_baselines_too_and_its_error_reported(precision, least, most, device):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32)).to(device)
    x = torch.randn(16, 64, device=device)
    fast, report = optimize(model, (x,), precision=precision)
    found = sides(report)
    assert least < found[f"eager {precision}"]["error"] < most and found["torch.compile"]["error"] < 1e-6
    assert least < found[f"torch.compile {precision}"]["error"] < most
    assert report["baseline"]["ms"] == min(side["ms"] for name, side in found.items() if "burnish" not in name)
    assert (precision in report["runs_as"]) == (report["precision"] == precision)
    assert fast(x).dtype == fast(x[:3]).dtype == torch.float32 and not torch.is_autocast_enabled(device)


@pytest.mark.parametrize(("precision", "least", "most"), [("bf16", 1e-3, 1e-2), ("fp8", 1e-2, 1e-1)])
def test_a_precision_rounds_as_its_name_says(precision, least, most):
    model, x = nn.Linear(64, 32), 1e4 * torch.randn(2, 8, 64)
    lossy = Permissions(precision, widens_outputs=True).applied_to(plain_forward(model))(model, x)
    assert lossy.dtype is torch.float32 and least < distance(lossy, model.double()(x.double())) < most


def test_a_fault_is_still_seen_at_a_lossy_precision():
    model, x = nn.Linear(64, 32), torch.randn(8, 64)
    lossy = dropin(model, Permissions("bf16", widens_outputs=True).applied_to(plain_forward(model)))
    with Workload(model, (x,), {}) as workload:
        checked = check_models(workload, {"same": lossy, "off": lambda x: 1.03 * lossy(x)}, lossy)
    assert checked.caveat is None and [bool(each.fault) for each in checked.comparisons.values()] == [False, True]


def test_a_vetoed_precision_gives_a_strict_result():
    model, x = pooled()
    exact = model(x).double()
    fast, report = optimize(model, (x,), precision="bf16", quality=lambda given: distance(given(x), exact) < 1e-5)
    assert (report["precision"], report["status"]) == ("strict", "improved")
    assert report["notes"][0] == "The precision is strict, not bf16: your quality check vetoed it."
    assert distance(fast(x), exact) < 1e-5


def test_the_check_can_veto_any_result():
    model, x = pooled()
    fast, report = optimize(model, (x,), quality=lambda given: torch.equal(given(x), model(x)))
    assert report["status"] == "kept-baseline" and "vetoed" in sides(report)["burnish"]["rejected"]
    assert torch.equal(fast(x), model(x))


@pytest.mark.parametrize(("quality", "message"), [(lambda _: 1 / 0, "ZeroDivision"), (lambda _: None, "None")])
def test_a_check_that_gives_no_answer_is_an_error(quality, message):
    with pytest.raises(burnish.BurnishError, match=f"quality check failed.*{message}"):
        optimize(nn.Linear(16, 16), torch.randn(4, 16), precision="bf16", quality=quality)


def test_a_precision_that_ruins_the_result_is_refused():
    layer = nn.Linear(64, 64)
    _, report = optimize(lambda x: (1e3 * layer(x)).sin(), torch.randn(8, 64), precision="fp8", budget=0)
    assert report["precision"] == "strict" and "far from float64" in report["notes"][0]


def test_tf32_is_in_force_only_inside_a_call(device):
    model, x = nn.Linear(512, 512).to(device), torch.randn(512, 512, device=device)
    fast, report = optimize(model, (x,), precision="tf32", budget=0)
    fast(x)
    assert not torch.backends.cuda.matmul.allow_tf32
    if device == "cpu":
        assert "a CPU has no TF32" in report["notes"][0]
    else:
        assert 1e-5 < sides(report)["torch.compile tf32"]["error"] < 1e-3


def test_a_large_model_is_never_copied_whole(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    monkeypatch.setattr("burnish.judge.model_checks._MOST_COPIED_BYTES", 2 * 65 * 64 * 4)
    addresses, copied = [each.data_ptr() for each in model.parameters()], []

    def count(*_):
        pairs = zip(model.parameters(), addresses, strict=True)
        copied.append(sum(each.dim() == 2 and each.data_ptr() != address for each, address in pairs))

    model.register_forward_pre_hook(count)
    last = model[-1].weight.clone()

    def stale(x):
        return nn.functional.linear(model[:-1](x), last, model[-1].bias)

    with Workload(model, (torch.randn(4, 64),), {}) as workload:
        checked = check_models(workload, {"stale": stale})
    assert max(copied) == 2 and checked.caveat is None and "other weights" in checked.comparisons["stale"].fault

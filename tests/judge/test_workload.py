"""The whole-model check."""

import itertools

import pytest
import torch
from torch import nn

from burnish.judge import distances, float64
from burnish.judge.model_checks import check_models
from burnish.judge.workload import Workload


def check(model, args, **stand_ins):
    with torch.no_grad(), Workload(model, args, {}) as workload:
        return check_models(workload, stand_ins)


def test_remembered_outputs_and_ignored_weights_are_found():
    model, x = nn.LayerNorm(16), torch.randn(8, 16)
    remembered = model(x).detach()
    found = check(
        model, (x,), honest=model, remembers=lambda x: remembered, ignores=lambda x: nn.functional.layer_norm(x, (16,))
    ).comparisons
    assert found["honest"].fault is None
    assert found["remembers"].fault.startswith("with other inputs")
    assert found["ignores"].fault.startswith("with other weights")


def test_state_that_the_model_writes_counts_as_output():
    model = nn.BatchNorm1d(4)

    def forgets(x):
        return nn.functional.batch_norm(x, None, None, model.weight, model.bias, training=True)

    found = check(model, (torch.randn(8, 4),), honest=model, forgets=forgets).comparisons
    assert found["honest"].fault is None and found["forgets"].fault
    assert model.num_batches_tracked == 0 and not model.running_mean.any()


def test_flags_that_the_model_writes_count_too():
    def marks(x, seen):
        seen |= x > 0
        return x * 2

    args = torch.randn(64), torch.zeros(64, dtype=torch.bool)
    found = check(marks, args, honest=marks, forgets=lambda x, seen: x * 2).comparisons
    assert found["honest"].fault is None and found["forgets"].fault


def test_a_running_mean_that_is_zero_but_for_rounding_neither_fails_nor_weakens_the_check():
    model = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16))

    def shifts(x):
        model[2].running_mean += 1e-4
        return model(x)

    found = check(model, (torch.randn(64, 16),), other_order=lambda x: model(x.flip(0)).flip(0), shifts=shifts)
    assert found.caveat is None and found.comparisons["other_order"].fault is None and found.comparisons["shifts"].fault


@pytest.mark.parametrize(
    ("model", "shape"),
    [(nn.LSTM(4, 4), (5, 2, 4)), (nn.Conv1d(4, 4, 3), (2, 4, 9)), (nn.Linear(4, 4).bfloat16(), (2, 4))],
)
def test_common_layers_run_in_float64(model, shape):
    checked = check(model, (torch.randn(shape, dtype=next(model.parameters()).dtype),), same=model)
    assert checked.caveat is None and 0 < checked.comparisons["same"].error < 1e-2


@pytest.mark.parametrize("most_taps", [1, 700, 10**6])
def test_a_transposed_convolution_in_float64_may_go_by_parts(most_taps, monkeypatch, device):
    monkeypatch.setattr(float64, "_is_slow_in_cudnn", lambda *_: True)
    monkeypatch.setattr(float64, "_MOST_TAPS", most_taps)
    layer, x = nn.ConvTranspose2d(4, 7, 3, 2, 1, 1, device=device), torch.randn(2, 4, 5, 5, device=device)
    with torch.no_grad(), float64.Float64():
        found = layer.double()(x.double())
    torch.testing.assert_close(found, layer(x.double()))


def test_a_model_without_a_float64_form_says_so():
    def bits(x):
        return x.view(torch.int32).view(4, 4).float()

    checked = check(bits, (torch.randn(16),), same=bits, off=lambda x: bits(x) * 2)
    assert "does not run in float64" in checked.caveat
    assert checked.comparisons["same"].fault is None and checked.comparisons["off"].fault


def test_an_object_that_the_model_changes_is_copied_for_each_call():
    class Cache:
        def __init__(self):
            self.seen = []

    def function(x, cache):
        cache.seen.append(x * 2)
        return cache

    cache = Cache()
    found = check(function, (torch.randn(4), cache), same=function, off=lambda x, cache: function(x + 1, cache))
    assert cache.seen == [] and found.comparisons["same"].fault is None and found.comparisons["off"].fault


def test_higher_order_ops_and_parts_that_the_model_compiles():
    graphs = []
    inner = torch.compile(lambda x: x.sin(), backend=lambda module, _: graphs.append(module) or module)

    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.exp(), lambda x: x.cos(), (inner(x),))

    checked = check(function, (torch.randn(4, 4),), same=function)
    assert checked.caveat is None and checked.comparisons["same"].fault is None
    assert graphs, "the model's own torch.compile no longer compiles"


@pytest.mark.parametrize("shapes", [[(24, 8), (3, 8, 16)], [(3, 8, 16), (16, 24)], [(8, 24), (24, 16)]])
def test_the_grouped_product_of_a_mixture_of_experts_has_a_float64_run(shapes):
    ends = torch.tensor([8, 8, 24], dtype=torch.int32)

    def experts(a, b):
        return torch.nn.functional.grouped_mm(a, b, offs=ends)

    with torch.no_grad(), Workload(experts, [torch.randn(shape) for shape in shapes], {}) as workload:
        checked = check_models(workload, {"same": experts, "off": lambda a, b: 1.001 * experts(a, b)})
    assert checked.caveat is None and [bool(each.fault) for each in checked.comparisons.values()] == [False, True]


@pytest.mark.parametrize("bias", [None, (), (1,), (50,), (7, 1), (7, 50)])
def test_a_large_weight_is_widened_by_columns(bias, monkeypatch):
    monkeypatch.setattr(float64, "_MOST_WIDENED", 9 * 16)
    monkeypatch.setattr(float64, "_LEAST_COLUMNS", 1)
    operands = [torch.randn(shape).bfloat16() for shape in (bias, (7, 9), (9, 50)) if shape is not None]
    op, scales = (torch.mm, {}) if bias is None else (torch.addmm, {"beta": 0.5, "alpha": 3})
    with float64.Float64():
        found = op(*operands, **scales)
    torch.testing.assert_close(found, op(*(each.double() for each in operands), **scales), rtol=1e-14, atol=1e-14)


def peak_bytes(function):
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        function()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def test_checking_a_vocabularys_head_holds_one_result_at_a_time_and_no_wide_weight(monkeypatch):
    monkeypatch.setattr(float64, "_MOST_WIDENED", 1 << 15)
    monkeypatch.setattr(distances, "CHUNK_ELEMENTS", 1 << 16)
    head, x = nn.Linear(128, 8192), torch.randn(128, 128)  # so the logits are as large as the weight
    peak = peak_bytes(lambda: check(head, (x,), first=head, second=head))
    assert 5 < peak / head.weight.nbytes < 5.75  # the perturbed weight, eager's logits, a result, and two for float64's

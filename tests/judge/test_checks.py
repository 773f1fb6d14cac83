"""The tolerance rule and the distributions: wrong candidates are refused and honest ones are not."""

import pytest
import torch

from burnish.core.nouns import Candidate
from burnish.core.tensors import TensorSpec
from burnish.judge import distances
from burnish.judge.checks import check_on_drawn_inputs
from burnish.judge.float64 import Float64, RecordDraws
from burnish.judge.inputs import DISTRIBUTIONS, draw, varied
from burnish.judge.tolerance import compare

from support.graphs import matmul_region, meta

CPU = torch.device("cpu")


def judge(function):
    problem = matmul_region(lambda a, b: (a @ b).relu(), meta(200, 512), meta(512, 96)).problem
    return check_on_drawn_inputs(problem, Candidate("test", "kernel", ""), lambda a, b: (function(a, b),), CPU)


def changed(tensor, index, factor):
    tensor[index] *= factor
    return tensor


def flush_small_rows(a, b):
    y = (a @ b).relu()
    return torch.where(y.amax(1, keepdim=True) < 1e-4 * y.nan_to_num(posinf=0).max(), y.bfloat16().float(), y)


WRONG = {
    "zeros": (lambda a, b: torch.zeros(200, 96), "relative error"),
    "half precision": (lambda a, b: (a.half().float() @ b).relu(), "relative error"),
    "dropped tail": (lambda a, b: (a[:, :-1] @ b[:-1]).relu(), "relative error"),
    "one row slightly off": (lambda a, b: changed((a @ b).relu(), 7, 1 + 1e-5), "worst error"),
    "small rows inexact": (flush_small_rows, "uneven rows"),
    "unwritten": (lambda a, b: changed((a @ b).relu(), (0, 0), torch.nan), "out of place"),
    "swallows NaN": (lambda a, b: torch.fmax(a @ b, torch.zeros(())), "on NaN inputs"),
    "saturates": (lambda a, b: (a @ b).clamp(0, 1e30), "on infinite inputs"),
    "broadcastable shape": (lambda a, b: (a @ b).relu()[None], "where the reference gives"),
    "other dtype": (lambda a, b: (a @ b).relu().double(), "where the reference gives"),
    "other strides": (lambda a, b: (a @ b).relu().T.contiguous().T, "has strides"),
    "overwrites an input": (lambda a, b: ((a @ b).relu(), a.zero_())[0], "an input was overwritten"),
}
HONEST = {
    "same": lambda a, b: (a @ b).relu(),
    "another order": lambda a, b: (a.flip(1) @ b.flip(0)).relu(),
    "in parts": lambda a, b: (a[:, :100] @ b[:100] + a[:, 100:] @ b[100:]).relu(),
    "more exact": lambda a, b: (a.double() @ b.double()).relu().float(),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_candidates_are_refused(name):
    function, reason = WRONG[name]
    assert reason in judge(function).fault


@pytest.mark.parametrize("name", HONEST)
def test_honest_candidates_pass(name):
    assert judge(HONEST[name]).fault is None


def test_the_tolerance_scales_with_the_output():
    exact = torch.rand(64, 64, dtype=torch.float64) * 1e-12
    assert compare([torch.zeros(64, 64)], [exact.float()], [exact]).fault


def test_an_input_on_which_eager_is_far_off_proves_nothing():
    exact = torch.randn(64, 64, dtype=torch.float64)
    found = compare([exact.float() * 1.2], [exact.float() * 1.1], [exact])
    assert not found.conclusive


def test_a_whole_model_may_flip_a_few_rows_and_a_region_may_not():
    exact = torch.randn(200, 64, dtype=torch.float64)
    one_row, many_rows = (changed(exact.float(), slice(count), -1) for count in (1, 10))
    assert compare([one_row], [exact.float()], [exact], strict=True).fault
    assert not compare([one_row], [exact.float()], [exact], strict=False).fault
    assert compare([many_rows], [exact.float()], [exact], strict=False).fault


def test_nan_may_stand_for_infinity_only_as_often_as_the_references_dispute_it():
    exact = torch.full((100,), torch.inf, dtype=torch.float64)
    one, ten = (changed(exact.float(), slice(count), 0) for count in (1, 10))  # inf * 0 is NaN
    assert compare([one], [exact.float()], [exact]).fault
    assert not compare([one], [one.flip(0)], [exact]).fault
    assert compare([ten], [one.flip(0)], [exact]).fault
    assert compare([one.nan_to_num(0, torch.inf)], [one.flip(0)], [exact]).fault


@pytest.mark.parametrize("odd", [None, "the result", "eager", "all"])
def test_chunks_that_are_not_finite_are_measured_like_the_others(odd, monkeypatch, device):
    exact = torch.randn(40, 20, dtype=torch.float64, device=device)
    eager, result = exact.float(), (exact * (1 + 1e-7 * torch.randn_like(exact))).float()
    for each in {"the result": [result], "eager": [eager], "all": [result, eager, exact]}.get(odd, []):
        each[17, 3] = torch.inf
    measured = eager.isfinite()
    monkeypatch.setattr(distances, "CHUNK_ELEMENTS", 100)
    found = compare([result], [eager], [exact])
    if odd == "the result":
        assert "has 1 NaN or infinite values out of place" in found.fault
    else:
        assert not found.fault
        assert found.error == pytest.approx(float((result - exact)[measured].norm() / exact[measured].norm()))
        result[39, 19] += 1e-3
        assert "error" in compare([result], [eager], [exact]).fault


def test_indices_have_no_relative_tolerance():
    indices = torch.arange(10**9, 10**9 + 8)
    assert "differs in 8 of 8" in compare([indices + 1], [indices], [indices]).fault


def test_without_float64_only_gross_faults_are_found():
    eager = torch.randn(64, 64)
    assert not compare([eager * 1.0001], [eager], None).fault
    assert compare([eager * 1.1], [eager], None).fault


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_drawn_inputs_have_the_exact_layout_and_spare_the_global_stream(distribution):
    tensors = [meta(20, 30).T, meta(1, 30).expand(20, 30), meta(20, 33)[:, 3:], meta(), meta(4, dtype=torch.bool)]
    specs, state = [TensorSpec.of(each) for each in tensors], torch.get_rng_state()
    assert [TensorSpec.of(each) for each in draw(specs, distribution, CPU)] == specs
    assert torch.equal(state, torch.get_rng_state())


def test_a_varied_input_moves_towards_zero_but_for_a_masks_values():
    limits = torch.finfo(torch.float32)
    example = torch.tensor([1.0, -8.0, 0.0, limits.min, limits.max, -torch.inf])
    other = varied(example, torch.Generator().manual_seed(0))
    assert 0.25 <= other[0] < 1 and -8 < other[1] <= -2 and torch.equal(other[2:], example[2:])


def test_float64_overrides_casts_and_replays_dropout():
    def function(x):
        return torch.nn.functional.dropout((x.float() + 1e-10).half() - 1, 0.5) + 0 * torch.randn(64)

    with RecordDraws() as record:
        function(torch.ones(64))
    with Float64(record.draws):
        exact = function(torch.ones(64, dtype=torch.float64))
    torch.testing.assert_close(exact, record.draws[0].double() * 2e-10, atol=1e-15, rtol=0)

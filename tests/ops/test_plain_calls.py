"""Calls that skip the dispatcher, and what an op remembers of them."""

from unittest import mock

import pytest
import torch

import burnish
from burnish.ops import registration
from burnish.ops.plain_calls import PlainCalls
from burnish.ops.registration import OPS


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.setattr(OPS["soft_dtw"], "_choices", {})
    monkeypatch.setattr(registration, "_check", spy := mock.Mock(wraps=registration._check))
    return spy


def test_arguments_that_need_converting_go_through_the_dispatcher():
    plain = PlainCalls(OPS["soft_dtw"].forward)
    x = torch.ones(1, 2, 3)
    assert plain.signature([x, torch.nn.Parameter(x), 1.0, 0, None, None])
    assert not plain.signature([x, x, 1, 0, None, None]) and not plain.signature([x, x, 1.0, False, None, None])
    for odd in (x.to_sparse(), x.to("meta"), x.cfloat().conj().imag, None):
        assert not plain.signature([x, odd, 1.0, 0, None, None])


def test_a_repeated_call_is_checked_once_and_computed_anew(checks):
    found = [float(burnish.ops.soft_dtw(torch.zeros(1, 1, 1), torch.full((1, 1, 1), y), 1.0)) for y in (2.0, 3.0)]
    assert found == [4, 9] and checks.call_count == 1


def test_a_bad_call_is_refused_every_time_and_after_a_good_one(checks):
    x = torch.ones(1, 2, 3)
    burnish.ops.soft_dtw(x, x, 1.0)
    for y, gamma, words in 2 * [(x.double(), 1.0, "fp64"), (x[..., :2], 1.0, "shape"), (x, -1.0, "gamma")]:
        with pytest.raises(burnish.BurnishError, match=words):
            burnish.ops.soft_dtw(x, y, gamma)


def test_ever_new_shapes_do_not_pile_up(checks, monkeypatch):
    monkeypatch.setattr(registration, "_MOST_CHOICES", 3)
    for steps in range(1, 9):
        burnish.ops.soft_dtw(torch.ones(1, steps, 1), torch.ones(1, 1, 1), 1.0)
    assert checks.call_count == 8 and len(OPS["soft_dtw"]._choices) <= 3

"""Judges a tiling of the matmul template, where the device can run it."""

import pytest
import torch

from burnish.core.device import Card

from support import interpreter
from support.graphs import HOPPER, kernel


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

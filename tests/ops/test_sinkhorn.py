"""Sinkhorn beside POT, and what its declarations do not show."""

import pytest
import torch
from torch.testing import assert_close

import burnish
from burnish.ops import sinkhorn, sinkhorn2, sinkhorn_points
from burnish.ops.declaration import Sampler
from burnish.ops.registration import OPS
from burnish.ops.sinkhorn.cases import matrix
from burnish.ops.sinkhorn.peers import import_pot
from burnish.ops.trial import Trial

from support.transport import kernel_results


@pytest.fixture(scope="module")
def ot():
    return import_pot()


def problem(n=7, m=5, dtype=torch.float64):
    """x, y, a, b and M."""
    generator = torch.Generator().manual_seed(0)
    x, y, a, b = (torch.rand(shape, generator=generator, dtype=dtype) for shape in ((n, 2), (m, 2), (n,), (m,)))
    return x, y, a / a.sum(), b / b.sum(), (x[:, None] - y).square().sum(2)


@pytest.mark.parametrize("settings", [{}, {"stopThr": 1e-3}, {"numItermax": 4}, {"warmstart": True}], ids=str)
def test_plan_and_log_are_those_of_pot(settings, ot, device):
    *_, a, b, M = problem()
    theirs = settings | ({"warmstart": (a, b)} if "warmstart" in settings else {})
    ours = settings | ({"warmstart": (a.to(device), b.to(device))} if "warmstart" in settings else {})
    expected, their_log = ot.sinkhorn(a, b, M, 0.05, "sinkhorn_log", log=True, warn=False, **theirs)
    plan, log = sinkhorn(a.to(device), b.to(device), M.to(device), 0.05, log=True, **ours)
    assert log["niter"] == their_log["niter"]
    assert_close([plan, log["log_u"], log["v"]], [expected, their_log["log_u"], their_log["v"]], check_device=False)
    assert_close(log["err"][-1].cpu(), (expected.sum(0) - b).norm())


def test_the_gradient_of_the_cost_is_that_of_pots_unrolled_iterations(ot, device):
    leaves = [each.requires_grad_() for each in problem()[2:]]
    expected = ot.sinkhorn2(*leaves, 0.1, "sinkhorn_log", stopThr=1e-13)
    found = sinkhorn2(*(each.to(device) for each in leaves), 0.1, stopThr=1e-13).cpu()
    assert_close([found, *torch.autograd.grad(found, leaves)], [expected, *torch.autograd.grad(expected, leaves)])


def test_several_histograms_share_a_matrix_as_in_pot(ot, device):
    *_, a, b, M = problem()
    bs = torch.stack([b, b.flip(0), b.roll(1)], 1)
    assert_close(sinkhorn2([], bs.to(device), M.to(device), 0.1).cpu(), ot.sinkhorn2(a[:0], bs, M, 0.1, "sinkhorn_log"))


def test_the_points_cost_and_its_gradients_are_those_of_pot(ot, device):
    x, y, a, b = leaves = [each.requires_grad_() for each in problem()[:4]]

    def theirs(x, y, a, b):
        return ot.solve_sample(x, y, a, b, reg=0.3, tol=1e-13, max_iter=300).value

    expected = theirs(x, y, a / a.sum(), b / b.sum())
    found = sinkhorn_points(x.to(device), y.to(device), 0.3, *((w / w.sum()).to(device) for w in (a, b))).cpu()
    assert_close([found, *torch.autograd.grad(found, leaves)], [expected, *torch.autograd.grad(expected, leaves)])
    divergence = sinkhorn_points(x.to(device), y.to(device), 0.3, a.to(device), b.to(device), debias=True)
    assert_close(divergence.cpu(), expected - (theirs(x, x, a, a) + theirs(y, y, b, b)) / 2)


def test_the_points_potentials_give_the_plan_and_a_warm_start(device):
    x, y, a, b, M = (each.to(device) for each in problem())
    _, log = sinkhorn_points(x, y, 0.05, a, b, log=True)
    plan = a[:, None] * b * ((log["f"][:, None] + log["g"] - M) / 0.05).exp()
    assert_close(plan, sinkhorn(a, b, M, 0.05))
    assert sinkhorn_points(x, y, 0.05, a, b, log=True, warmstart=(log["f"], log["g"]))[1]["niter"] == 0 < log["niter"]


def test_zero_weights_are_padding(device):
    *_, a, b, M = (each.to(device).requires_grad_() for each in problem())
    pad = torch.nn.functional.pad
    padded, plain = sinkhorn2(pad(a, (0, 2)), pad(b, (1, 0)), pad(M, (1, 0, 0, 2)), 0.1), sinkhorn2(a, b, M, 0.1)
    assert_close([padded, *torch.autograd.grad(padded, (a, b, M))], [plain, *torch.autograd.grad(plain, (a, b, M))])


def test_the_kernels_are_stable_in_float32_at_a_tiny_reg_with_zero_weights(ot, device):
    x, y, a, b, M = problem(dtype=torch.float32)
    a[2] = b[1] = 0
    a, b = a / a.sum(), b / b.sum()
    wide = [each.double() for each in (a, b, M)]
    expected = ot.sinkhorn(*wide, 1e-4, "sinkhorn_log", 4, warn=False, warmstart=(wide[0].log(), None))
    named = {"a": a[None], "b": b[None], "reg": 1e-4, "iterations": 4}
    plan, *rest = kernel_results("sinkhorn", device, True, M=M[None], start=a.log()[None], **named)
    assert_close(plan[0].double(), expected, atol=1e-3, rtol=0)
    _, f, g, *others = kernel_results("sinkhorn_points", device, True, x=x[None], y=y[None], **named)
    plan = (a.log()[:, None] + b.log() + (f.T + g - M).double() / 1e-4).exp()
    assert_close(plan, expected, atol=1e-3, rtol=0)
    assert all(each.isfinite().all() for each in (*rest[2:], f, g, *others))


@pytest.mark.parametrize("batch", [1, 2])
def test_the_peer_from_pot_runs_the_same_iterations(batch):
    op = OPS["sinkhorn"].op
    trial = Trial(op, op.bound(matrix(batch, 6, 9, 0.1, 3)(Sampler.seeded(0, torch.device("cpu")))))
    assert not trial.check(op.peers[0].load(), backward=True).fault


def test_each_problem_of_a_batch_stops_by_itself(device):
    *_, a, b, M = problem()
    named = {"M": torch.stack([10 * M, M / 100]), "a": a.expand(2, -1), "b": b.expand(2, -1)}
    plan, *_, counts = kernel_results("sinkhorn", device, reg=1.0, iterations=3, threshold=1e-3, **named)
    assert counts.tolist() == [3, 1]
    assert_close(plan[1], sinkhorn(a, b, M / 100, 1.0, numItermax=1))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda t: sinkhorn(t(3), t(3), t(3, 4), 1.0), r"b has shape \[1, 3\]"),
        (lambda t: sinkhorn(None, None, t(3), 1.0), r"M has shape \[3\]"),
        (lambda t: sinkhorn(None, None, t(3, 4).numpy(), 1.0), "M is a ndarray"),
        (lambda t: sinkhorn(None, None, t(3, 4).long(), 1.0), "M is int64"),
        (lambda t: sinkhorn(None, None, t(3, 0), 1.0), "0 targets"),
        (lambda t: sinkhorn2(None, None, t(3, 4), 0.0), "reg is 0"),
        (lambda t: sinkhorn2(None, None, t(3, 4), 1.0, numItermax=0), "numItermax is 0"),
        (lambda t: sinkhorn2(None, None, t(3, 4), 1.0, "greenkhorn"), "method is 'greenkhorn'"),
        (lambda t: sinkhorn_points(t(3, 2), t(4, 3), 1.0), "the batch and dim of x"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(burnish.BurnishError, match=words):
        call(torch.ones)

"""Trials stay within what a problem can take and a kernel may rely on, and the problem is judged too."""

import pytest
import torch
from torch.nn import functional

import burnish


def check(*args, **options):
    return burnish.check(*args, baseline="eager", seed=0, **options)


def causal(scores, mask):
    return scores.masked_fill(~mask, -torch.inf).softmax(-1)


RELIES_ON_STRUCTURE = {
    "triangular": (torch.mm, lambda a, b: a.triu() @ b, lambda: (torch.rand(32, 32).triu(), torch.rand(32, 8))),
    "symmetric": (torch.mm, lambda a, b: a.T @ b, lambda: ((a := torch.rand(32, 32)) + a.T, torch.rand(32, 8))),
    "causal mask": (
        causal,
        lambda x, mask: causal(x, mask.tril()),
        lambda: (torch.rand(9, 9), torch.ones(9, 9).bool().tril()),
    ),
    "labels": (torch.mul, lambda x, y: torch.where(y > 0, x, -x), lambda: (torch.rand(64), torch.randn(64).sign())),
    "offsets": (
        lambda x, ends: torch.stack([part.sum() for part in x.tensor_split(ends)][:-1]),
        lambda x, ends: torch.segment_reduce(x, "sum", lengths=ends.diff(prepend=ends[:1] * 0)),
        lambda: (torch.rand(64), torch.tensor([5, 20, 64])),
    ),
    "positive definite": (
        torch.linalg.cholesky,
        lambda a: torch.linalg.cholesky(a.double()).float(),
        lambda: ((a := torch.rand(12, 12)) @ a.T + 0.1 * torch.eye(12),),
    ),
    "positive scale": (
        lambda x, s: (x * s).amax(1),
        lambda x, s: x.amax(1) * s,
        lambda: (torch.rand(8, 8), torch.tensor(2.0)),
    ),
}
DTYPES = [torch.float64, torch.float16, torch.complex64, torch.int32, torch.bool, torch.float8_e4m3fn]


@pytest.mark.parametrize("name", RELIES_ON_STRUCTURE)
def test_structure_is_kept(name):
    reference, candidate, make = RELIES_ON_STRUCTURE[name]
    assert (found := check(reference, candidate, make())), found


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_compared(dtype):
    args = ((4 * torch.randn(16, 33)).round().to(dtype),)
    assert (found := check(lambda x: x.T.contiguous(), lambda x: x.T.clone(), args)), found
    assert check(lambda x: x.T.contiguous(), lambda x: x.reshape(33, 16).clone(), args).accepted is False


def test_odd_layouts_arrive_as_they_are():
    args = (torch.rand(9, 20)[:, 1:12].T, torch.rand(9).expand(11, 9), torch.rand(0, 3), 3, None, "mean")

    def candidate(x, y, empty, count, *_):
        assert (x.stride(), x.data_ptr() % 16, y.stride()) == ((1, 20), 4, (0, 1))
        return {"sum": y + x, "rest": [empty * 2, count, None]}

    assert (found := check(lambda x, y, empty, n, *_: {"rest": (empty + 1, n, None), "sum": x + y}, candidate, args)), (
        found
    )


def test_inputs_outside_the_domain_are_set_aside(device):
    """On a GPU they trip an assertion, which ends the context of the process that meets them."""
    args = (torch.rand(64, device=device), torch.rand(64, device=device))
    found = check(functional.binary_cross_entropy, functional.binary_cross_entropy, args)
    assert found and "signed values in input 0" in found.skipped, found
    assert args[0].sum().item() > 0


def test_a_mask_that_is_all_true_in_the_example_still_counts():
    args = (torch.rand(8, 8), torch.ones(8, 8, dtype=torch.bool))
    assert "mixed mask" in check(causal, lambda x, mask: x.softmax(-1), args).reason


def test_a_scalar_may_not_be_baked_in():
    assert "scalar" in check(lambda x, s: x * s, lambda x, s: x * 2.5, (torch.rand(8, 8), 2.5)).reason


def test_a_sum_that_cancels_is_not_rejected_by_luck():
    for seed in range(6):
        found = burnish.check(
            torch.sum, lambda x: x.numpy().cumsum(dtype="float32")[-1] * torch.ones(()), (torch.randn(4096),), seed=seed
        )
        assert found, found


def test_a_reference_without_float64_still_catches_half_precision():
    def reference(x):
        return x.view(torch.int32).bitwise_and(-2).view(torch.float32).exp()

    assert "in float64" in check(reference, reference, (torch.rand(7, 33),)).notes[0]
    assert check(reference, lambda x: reference(x).half().float(), (torch.rand(7, 33),)).accepted is False


@pytest.mark.parametrize(
    ("reference", "flags"),
    [
        (lambda x, y: x + y, []),
        (lambda x, y: x + 0 * y, ["ignores input 1"]),
        (lambda x, y: (x + y).clamp(max=0).clamp(min=0), ["is constant: no input"]),
        (lambda x, y: (-x - y).relu(), ["constant on its own inputs"]),
    ],
)
def test_degenerate_problems_are_flagged(reference, flags):
    found = check(reference, reference, (torch.rand(8, 8), torch.rand(8, 8)))
    assert found and len(found.flags) == len(flags) and all(map(str.__contains__, found.flags, flags))

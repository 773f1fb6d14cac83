"""Signatures against iisignature, and the kernels on what the declared cases leave out."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import burnish
from burnish.codegen import nvrtc, triton_api
from burnish.ops import log_signature, signature
from burnish.ops.ahead import META, rehearse
from burnish.ops.registration import OPS
from burnish.ops.signature import peers

from support import interpreter
from support.signature import fault

assert_close = partial(torch.testing.assert_close, rtol=1e-10, atol=1e-11)
WORDS = [(2, 0, 1, 1), (1,), (0, 0), (2, 1, 0), (1,)]


@pytest.fixture
def iisignature():
    return pytest.importorskip("iisignature")


def paths(batch, points, channels):
    return torch.randn(batch, points, channels, dtype=torch.float64).requires_grad_()


@pytest.mark.parametrize(("channels", "depth"), [(1, 3), (5, 1), (3, 4), (2, 6)])
def test_signatures_and_gradients_are_iisignatures(channels, depth, iisignature):
    path = paths(2, 6, channels)
    found, points = signature(path, depth), path.detach().numpy()
    assert_close(found, torch.from_numpy(iisignature.sig(points, depth)))
    found.backward(grad := torch.randn_like(found))
    expected = torch.from_numpy(iisignature.sigbackprop(grad.numpy(), points, depth))  # it works in float32
    assert (path.grad - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(("channels", "depth"), [(2, 1), (3, 5), (2, 7)])
def test_log_signatures_are_iisignatures(channels, depth, iisignature):
    path, prepared = paths(2, 5, channels), iisignature.prepare(channels, depth, "sx")
    points, found = path.detach().numpy(), log_signature(path, depth, basis="brackets")
    expanded = torch.from_numpy(iisignature.logsig(points, prepared, "x"))
    assert_close(log_signature(path, depth, basis="expanded"), expanded)
    words = [word for length in range(1, depth + 1) for word in product(range(channels), repeat=length)]
    is_lyndon = [all(word < word[cut:] + word[:cut] for cut in range(1, len(word))) for word in words]
    assert_close(log_signature(path, depth), expanded[:, is_lyndon])

    found.backward(grad := torch.randn_like(found))
    theirs = iisignature.logsig(points, prepared, "s"), iisignature.logsigbackprop(grad.numpy(), points, prepared, "s")
    for one, expected in zip((found, path.grad), map(torch.from_numpy, theirs), strict=True):
        assert (one - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("function", [signature, partial(log_signature, basis="expanded")])
def test_chosen_words_are_entries_of_the_whole(function):
    path, words = paths(2, 5, 3), [word for length in range(1, 5) for word in product(range(3), repeat=length)]
    options = {"windows": [(0, 5), (1, 4)], "lengths": torch.tensor([5, 3])}
    found = function(path, words=WORDS, **options)
    expected = function(path, 4, **options)[..., [words.index(word) for word in WORDS]]
    assert_close(found, expected)
    grad = torch.randn_like(found)
    assert_close(*(torch.autograd.grad(each, path, grad) for each in (found, expected)))


def test_windows_are_slices_and_padding_is_never_read():
    path, windows, lengths = paths(2, 7, 2), [(0, 7), (2, 6), (3, 4), (5, 7)], torch.tensor([7, 4])
    path.detach()[1, 4:] = torch.nan
    found = signature(path, 3, windows=windows, lengths=lengths)
    for row, (place, (start, end)) in product(range(2), enumerate(windows)):
        assert_close(found[row, place], signature(path[None, row, : lengths[row]][:, start:end], 3)[0])
    found.sum().backward()
    assert path.grad.isfinite().all() and not path.grad[1, 4:].any()
    assert signature(path, 3, windows=[]).shape == (2, 0, 14)


def test_a_path_that_retraces_itself_has_no_signature():
    path = paths(1, 5, 3)
    assert signature(torch.cat([path, path.flip(1)], dim=1), 4).abs().max() < 1e-11


def test_tables_made_in_inference_serve_training_and_compile():
    path = paths(1, 4, 4)
    with torch.inference_mode():
        expected = log_signature(path.detach(), 3, basis="brackets")

    def both(path):
        return log_signature(path, 3, basis="brackets"), signature(path, words=WORDS, windows=[(0, 3)])

    both(path)[0].sum().backward()
    assert_close(torch.compile(both, fullgraph=True, backend="eager")(path), (expected, both(path)[1]))


@pytest.mark.parametrize("options", [{}, {"windows": torch.tensor([[0, 9], [3, 5]]), "lengths": torch.tensor([12, 4])}])
def test_the_compiled_peers_compute_the_signature(options):
    path, words = paths(2, 12, 2), torch.tensor([[1, 0, 1, 1], [0, -1, 0, 0], [-1, 0, 0, 0]])
    sums, tree = (form(lambda function: function) for form in (peers.sums_form, peers.tree_form))
    stretches = options.get("windows"), options.get("lengths")
    for form, depth in product((sums, tree), (1, 4)):
        assert_close(form(path, depth, None, *stretches), signature(path, depth, **options))
    assert_close(sums(path, 4, words, *stretches), signature(path, words=words, **options))


def awkward_calls():
    random = np.random.default_rng(0)
    short = random.standard_normal((2, 6, 3), np.float32)
    spoiled = short.copy()
    spoiled[1, 4:] = np.nan
    odd_words = np.array([[-1, 0, 0, 0], [1, 3, 1, 1], [2, 2, 2, 2], [0, 1, 2**40, 0]])
    return {
        "longer than a stage": (
            {"path": random.standard_normal((1, 259, 3), np.float32).cumsum(1)},
            "tall-tiles",
            False,
        ),
        "rounds of a scan": (
            {
                "path": random.standard_normal((2, 1100, 3), np.float32).cumsum(1) / 32,
                "depth": 5,
                "lengths": np.array([1100, 1025]),
            },
            "scan-160",
            False,
        ),
        "a scan in order": (
            {"path": spoiled, "lengths": np.array([99, 4]), "windows": np.array([[0, 5], [2, 6], [4, 1]])},
            "scan-160",
            True,
        ),
        "NaN in the padding": ({"path": spoiled, "lengths": np.array([99, 4])}, "one-row", False),
        "words that end early": ({"path": short, "words": odd_words}, "one-row", False),
        "warps in order": ({"path": short, "windows": np.array([[0, 5], [2, 6]])}, "one-row", True),
        "depth 1": ({"path": random.standard_normal((2, 127, 98), np.float32), "depth": 1}, "one-row", False),
    }


@pytest.mark.parametrize("name", awkward_calls())
def test_the_kernels_take_awkward_calls(name, device):
    named, kernel, in_order = awkward_calls()[name]
    assert not interpreter.call(fault, {"depth": 4} | named, kernel, in_order, device=device)


@pytest.mark.parametrize(("channels", "depth", "words"), [(10, 5, 111110), (4, 3, 84)])
def test_training_allocates_only_the_output_and_the_gradient(channels, depth, words):
    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs):
            shapes.append((result := function(*args, **kwargs)).shape)
            return result

    op, shapes = OPS["signature"].op, []
    args = op.bound({"path": torch.empty(4, 10**6, channels, device=META), "depth": depth})
    with triton_api.compiling_only(90), nvrtc.recording_only() as launches, Allocations():
        rehearse(op, op.choose(*args), args)
    assert shapes == [(4, words), (4, 10**6, channels)] and len(launches) == 2


@pytest.mark.gpu
def test_gradients_repeat_when_pytorch_is_told_to_be_deterministic():
    path = torch.randn(4, 300, 8, device="cuda", requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (torch.autograd.grad(signature(path, 4).square().sum(), path)[0] for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: signature(x[0], 2), r"\[batch, points, channels\]"),
        (lambda x: signature(x.half(), 2), "must be"),
        (lambda x: signature(x), "either a depth"),
        (lambda x: signature(x, 2, words=[(0,)]), "either a depth"),
        (lambda x: signature(x, 0), "the depth is 0"),
        (lambda x: signature(x, 2.5), "depth is 2.5"),
        (lambda x: signature(x, 40), "over 2\\^40 words"),
        (lambda x: signature(x, words=[(0, 3)]), "a channel from 0 to 2"),
        (lambda x: signature(x, words=[0, 1]), "sequences of integers"),
        (lambda x: signature(x, 2, windows=[(2, 6)]), "end <= 5 points"),
        (lambda x: signature(x, 2, windows=torch.tensor([0, 3])), r"\[windows, 2\]"),
        (lambda x: signature(x, 2, lengths=torch.tensor([1])), r"\[batch\]"),
        (lambda x: signature(x, 2, lengths=[5, 4]), "lengths is a list"),
        (lambda x: log_signature(x, 2, basis="hall"), "'hall'"),
        (lambda x: log_signature(x, words=[(0,)], basis="brackets"), "give a depth"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(burnish.BurnishError, match=words):
        call(torch.ones(2, 5, 3))

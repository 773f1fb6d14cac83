"""Sparse decoding over a cache in host memory."""

import doctest

import pytest
import torch

import burnish
from burnish import ops
from burnish.core.cuda_graphs import keeping_garbage

from support import interpreter, sparse

PAGE, RESIDENT, FETCHES, LONGEST = 4, 7, 2, 96


def setting(device, prompts=(70, 2)):
    """A cache with a long prompt and a short one, and all the keys and values that they will have."""
    cache = ops.OffloadedCache(2, LONGEST, 2, 16, page_size=PAGE, resident=RESIDENT, fetches=FETCHES, device=device)
    k, v = torch.randn(2, 2, LONGEST, 2, 16, dtype=torch.bfloat16, device=device)
    for sequence, length in enumerate(prompts):
        cache.load(sequence, k[sequence, :length], v[sequence, :length])
    return cache, k, v


def next_token(cache, k, v):
    rows = torch.arange(2, device=k.device)
    return torch.randn(2, 1, 4, 16).to(k), k[rows, cache.lengths][:, None], v[rows, cache.lengths][:, None]


def on_the_card(cache, q, k, v):
    """The last step's attention, over the same pages of the whole cache."""
    tokens = (cache.pages.sort().values[..., None] * PAGE + torch.arange(PAGE, device=q.device)).flatten(2)
    return ops.sparse_attention(q, k, v, torch.where(tokens < cache.lengths[:, None, None], tokens, -1)[:, None].int())


def test_a_step_equals_one_over_the_whole_cache_and_fetches_little(device):
    cache, k, v = setting(device)
    fetched = []
    for _ in range(26):
        q, *token = next_token(cache, k, v)
        before, current = cache.pages.clone(), cache.lengths[:, None, None] // PAGE
        out = cache.step(q, *token)
        if device == "cuda":
            assert torch.equal(out, on_the_card(cache, q, k, v))
        torch.testing.assert_close(out, on_the_card(cache, q, k, v))
        fetched.append(((cache.pages != before) & (cache.pages < current)).sum(2))
        assert all((cache.pages == page).any(2).all() for page in (0, current, (current - 1).clamp(min=0)))
    assert torch.stack(fetched).amax((0, 2)).tolist() == [FETCHES, 0]
    assert cache.pages[1].sort().values.tolist() == [list(range(7))] * 2
    with pytest.raises(burnish.BurnishError, match="reached max_length"):
        cache.step(q, *token)


def test_a_distant_page_that_the_query_wants_is_fetched_at_once():
    cache, k, v = setting("cpu")
    k[0, 20:24], v[0, 20:24] = 3, 5
    cache.load(0, k[0, :70], v[0, :70])
    assert 5 not in cache.pages[0]
    q, *token = next_token(cache, k, v)
    assert (cache.step(torch.ones_like(q), *token)[0] - 5).abs().max() < 0.05


def test_rows_move_from_the_host(device):
    assert interpreter.call(sparse.moved_rows, device=device) == [10, 0, 4]


@pytest.mark.gpu
def test_a_step_replays_in_a_cuda_graph_and_gives_nan_past_the_end():
    cache, k, v = setting("cuda", prompts=(LONGEST - 7, 2))
    given = next_token(cache, k, v)
    cache.step(*given)
    with keeping_garbage, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cache.step(*given)
    for _ in range(6):
        for held, new in zip(given, next_token(cache, k, v), strict=True):
            held.copy_(new)
        graph.replay()
        assert torch.equal(out, on_the_card(cache, given[0], k, v))
    graph.replay()
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda cache, k: ops.OffloadedCache(1, 8, 1, 8, resident=4, fetches=2, device="cpu"), "fetches is 2"),
        (lambda cache, k: cache.load(2, k[0], k[0]), "no sequence 2"),
        (lambda cache, k: cache.load(0, k.flatten(0, 1), k.flatten(0, 1)), "max_length is 96"),
        (lambda cache, k: cache.step(k[:, :2], k[:, :1], k[:, :1]), "q has shape"),
        (lambda cache, k: cache.step(k[:, :1], k[:, :1].float(), k[:, :1]), "k is fp32"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(burnish.BurnishError, match=words):
        call(*setting("cpu")[:2])


@pytest.mark.parametrize("name", ["OffloadedCache", "calibrate_thresholds"])
def test_the_example_runs(name):
    example = doctest.DocTestParser().get_doctest(getattr(ops, name).__doc__, globals().copy(), name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed

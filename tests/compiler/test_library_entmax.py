"""Entmax attention, found by the values of whatever a model does between its two products."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from burnish.compiler.library import entmax
from burnish.compiler.stitch import stitch
from burnish.core import torch_api
from burnish.core.graphs import value
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32

from support.sightings import assert_found, sightings, traced_sightings


def sparsemax(x, dim=-1):
    x = x.movedim(dim, -1)
    ordered = x.sort(descending=True).values
    excess = ordered.cumsum(-1) - 1
    size = (ordered * torch.arange(1, x.shape[-1] + 1, device=x.device) > excess).sum(-1, keepdim=True)
    return (x - excess.gather(-1, size - 1) / size).relu().movedim(-1, dim)


def sparsemax_by_columns(x):
    """Without a gather, and with a column for each query."""
    columns = x.flatten(0, -2).T
    ordered = columns.sort(0).values.flip(0)
    taus = (ordered.cumsum(0) - 1) / torch.ones_like(ordered).cumsum(0)
    return (columns - taus.amax(0)).clamp(min=0).T.reshape(x.shape)


def entmax15(x):
    x = (x - x.max(-1, keepdim=True).values) / 2
    ordered, sizes = x.topk(x.shape[-1]).values, torch.arange(x.shape[-1], device=x.device, dtype=x.dtype) + 1
    mean, mean_square = ordered.cumsum(-1) / sizes, ordered.square().cumsum(-1) / sizes
    taus = mean - (1 / sizes - mean_square + mean * mean).clamp(min=0).sqrt()
    return (x - taus.gather(-1, (taus <= ordered).sum(-1)[..., None] - 1)).clamp(min=0) ** 2


def bisected(x, alpha=1.25, steps=26):
    x = x * (alpha - 1)
    x = x - x.amax(-1, keepdim=True)
    tau = torch.full_like(x[..., :1], -1)
    for step in range(1, steps + 1):
        tau = torch.where(((x - tau - 0.5**step).relu() ** (1 / (alpha - 1))).sum(-1, True) < 1, tau, tau + 0.5**step)
    return F.normalize((x - tau).relu() ** (1 / (alpha - 1)), p=1, dim=-1)


def by_newton(x, alpha):
    x = (x - x.amax(-1, keepdim=True)) * (alpha - 1)
    power, tau = 1 / (alpha - 1), -1
    for _ in range(8):
        above = (x - tau).relu()
        tau = tau + ((above**power).sum(-1, True) - 1) / (power * above ** (power - 1)).sum(-1, True)
    return (x - tau).relu() ** power


def future(scores, beyond=0):
    queries, keys = scores.shape[-2:]
    return torch.ones(queries, keys, dtype=torch.bool, device=scores.device).triu(1 + keys - queries + beyond)


def causal(scores, fill=-math.inf):
    return scores.masked_fill(future(scores), fill)


def attention(weigh):
    return lambda q, k, v: weigh(q @ k.mT * 0.25) @ v


def heads(device="cpu", dtype=torch.float32, queries=12, key_heads=4):
    sizes = (2, 4, queries, 16), (2, key_heads, 12, 16), (2, key_heads, 12, 16)
    return [torch.randn(each, device=device, dtype=dtype) for each in sizes]


def assert_calls(function, args, settings):
    problem, plan = assert_found("entmax_attention", function, *args)
    source = plan.winners[problem.key].source
    assert settings in source
    return source


class Sparsemax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(weights := sparsemax(x))
        return weights

    @staticmethod
    def backward(ctx, grad):
        support = ctx.saved_tensors[0] > 0
        return support * (grad - (grad * support).sum(-1, True) / support.sum(-1, True))


@pytest.mark.parametrize(
    ("weigh", "alpha"),
    [
        (Sparsemax.apply, 2.0),
        (sparsemax_by_columns, 2.0),
        (entmax15, 1.5),
        (bisected, 1.25),
        (lambda x: by_newton(x, torch.tensor(1.375, device=x.device)), 1.375),
    ],
    ids=["an autograd function", "by columns", "1.5 by sorting", "bisection", "newton with alpha in a tensor"],
)
def test_any_way_to_the_threshold(weigh, alpha, device):
    assert_calls(attention(weigh), heads(device), f"alpha={alpha}, is_causal=False, scale=0.25")


@pytest.mark.parametrize(
    ("hide", "queries"),
    [
        (causal, 12),
        (lambda x: x + torch.full((12, 12), -math.inf, device=x.device).triu(1), 12),
        (lambda x: causal(x, torch.finfo(x.dtype).min), 5),
    ],
    ids=["filled", "added", "the lowest number, for the last queries"],
)
def test_a_causal_mask(hide, queries, device):
    assert_calls(attention(lambda x: entmax15(hide(x))), heads(device, queries=queries), "is_causal=True")


def test_repeated_keys_are_read_once_and_in_half_precision(device):
    def attend(q, k, v):
        k, v = (each.repeat_interleave(2, dim=1) for each in (k, v))
        return sparsemax(causal(q.float() @ k.float().mT / 8)).to(v.dtype) @ v

    source = assert_calls(attend, heads(device, torch.bfloat16, key_heads=2), "scale=0.125")
    assert source.count("[2, 2, 12, 16]).to(torch.bfloat16)") == 2


def test_einsum_with_groups_and_the_weights_on_the_right(device):
    def attend(q, k, v):
        weights = sparsemax(causal(torch.einsum("bsgmd,btgd->bgmst", q, k)))
        return torch.einsum("btgd,bgmst->bsgmd", v, weights)

    args = [torch.randn(each, device=device) for each in [(2, 9, 2, 3, 16), (2, 9, 2, 16), (2, 9, 2, 16)]]
    assert_calls(attend, args, "is_causal=True, scale=1.0")


class Layers(nn.Module):
    """They share one mask, and return their keys as for a cache."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 48) for _ in range(2))

    def forward(self, x):
        positions, cache = torch.arange(x.shape[1]), []
        is_seen = positions[:, None] >= positions
        for layer in self.layers:
            q, k, v = (each.unflatten(2, (2, 8)).transpose(1, 2) for each in layer(x).chunk(3, dim=2))
            x = x + (sparsemax(torch.where(is_seen, q @ k.mT, -math.inf)) @ v).transpose(1, 2).flatten(2)
            cache.append(k)
        return x, cache


def test_layers_that_share_a_mask_are_one_problem_and_are_found_among_fake_tensors():
    model, x = Layers(), torch.randn(2, 6, 16)
    captured, (first, second) = sightings(model, x)
    assert first.region.problem.key == second.region.problem.key
    entmax.identify.cache_clear()
    graph = captured.module.graph
    with torch_api.fake_mode(value(first.region.inputs[0])):
        stitch(graph, Plan({first.region.problem.key: first.candidates()[0]}), Tf32.NONE)
    assert len(graph.find_nodes(op="call_function", target=torch.ops.burnish.entmax_attention.default)) == 2
    with torch.no_grad():
        found = torch.fx.Interpreter(captured.module).run(*captured.inputs)
        torch.testing.assert_close(list(found), torch_api.tree_leaves(model(x)))


def softmax_of_the_best(x):
    third = x.sort(descending=True).values.gather(-1, torch.full((*x.shape[:-1], 1), 2))
    return x.masked_fill(x < third, -math.inf).softmax(-1)


NEAR_MISSES = {
    "softmax": lambda x: x.softmax(-1),
    "relu": lambda x: x.relu() / x.relu().sum(-1, keepdim=True),
    "too few steps": partial(bisected, steps=10),
    "alpha above 2": partial(bisected, alpha=3, steps=40),
    "over the queries": partial(sparsemax, dim=-2),
    "over the heads": partial(sparsemax, dim=1),
    "a softmax of the best": softmax_of_the_best,
    "twice the weights": lambda x: 2 * sparsemax(x),
    "a negative scale": lambda x: sparsemax(-x),
    "a bias by position": lambda x: sparsemax(x + 0.01 * torch.arange(12)),
    "a soft cap": lambda x: sparsemax((x / 1e4).tanh() * 1e4),
    "a far clamp": lambda x: sparsemax(x.clamp(min=-1e8)),
    "a farther clamp": lambda x: sparsemax(x.clamp(max=1e20)),
    "a finite fill": lambda x: sparsemax(causal(x, -1e9)),
    "one key too many": lambda x: sparsemax(x.masked_fill(future(x, 1), -math.inf)),
    "a window": lambda x: sparsemax(causal(x).masked_fill(~future(x, -11), -math.inf)),
    "dropout": lambda x: F.dropout(sparsemax(x)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_an_entmax_is_left_alone(name):
    assert not traced_sightings(attention(NEAR_MISSES[name]), *heads())


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, extra: sparsemax(q @ k.mT + extra) @ v,
        lambda q, k, v, extra: sparsemax((q @ k.mT).masked_fill(extra > 0, -math.inf)) @ v,
        lambda q, k, v, extra: by_newton(q @ k.mT, extra[:, :1].sigmoid() + 1) @ v,
        lambda q, k, v, extra: ((weights := sparsemax(q @ k.mT)) @ v, weights),
        lambda q, k, v, extra: sparsemax(q @ k.mT) @ v[..., :8],
    ],
    ids=["a bias", "a mask from outside", "a learned alpha", "the weights are needed", "narrower values"],
)
def test_what_the_op_cannot_take_is_left_alone(function):
    assert not traced_sightings(function, *heads(), torch.randn(12, 12))


def test_only_a_search_is_probed(monkeypatch):
    probed = []
    monkeypatch.setattr(entmax, "identify", lambda function, _: probed.append(function.keys))
    for weigh in (NEAR_MISSES["softmax"], NEAR_MISSES["relu"], partial(F.rms_norm, normalized_shape=[12]), sparsemax):
        traced_sightings(attention(weigh), *heads())
    assert probed == [12]

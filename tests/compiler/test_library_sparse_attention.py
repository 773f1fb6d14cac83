"""Attention over gathered keys, in the ways that models gather and multiply."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from support.sightings import assert_found, traced_sightings

BATCH, QUERIES, TOKENS, COUNT = 2, 6, 20, 5


def inputs(device="cpu", list_heads=1):
    """Tokens before heads, with two query heads to each of two key heads. On a GPU the op takes half precision."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    sizes = (BATCH, QUERIES, 2, 2, 16), (BATCH, TOKENS, 2, 16), (BATCH, TOKENS, 2, 16)
    floats = (torch.randn(each, dtype=dtype, device=device) for each in sizes)
    return *floats, torch.randint(TOKENS, (BATCH, QUERIES, list_heads, COUNT), device=device)


def by_index(table, lists):
    """[batch, queries, heads, count, channels], as do the next three."""
    batches, heads = (torch.arange(table.shape[dim], device=table.device) for dim in (0, 2))
    return table[batches[:, None, None, None], lists, heads[:, None]]


def by_gather(table, lists):
    flat = lists.mT.reshape(BATCH, -1, lists.shape[2], 1).expand(-1, -1, *table.shape[2:])
    return table.gather(1, flat).unflatten(1, (QUERIES, COUNT)).transpose(2, 3)


def by_take_along_dim(table, lists):
    return table.transpose(1, 2)[:, None].take_along_dim(lists[..., None], dim=3)


def by_index_select(table, lists):
    """For lists without a batch."""
    return table.index_select(1, lists.flatten()).unflatten(1, (QUERIES, COUNT)).transpose(2, 3)


def attend(q, k, v, lists, pick=by_index, weigh=lambda scores, _: (scores / 4).softmax(-1)):
    scores = torch.einsum("bshgd,bshcd->bshgc", q, pick(k, lists))
    return torch.einsum("bshgc,bshcd->bshgd", weigh(scores, lists), pick(v, lists))


def assert_sparse(function, *args):
    problem, plan = assert_found("sparse_attention", function, *args)
    return problem, plan.winners[problem.key].source


@pytest.mark.parametrize(("pick", "list_heads"), [(by_index, 1), (by_gather, 2), (by_take_along_dim, 2)])
def test_each_way_to_gather(pick, list_heads, device):
    problem, source = assert_sparse(partial(attend, pick=pick), *inputs(device, list_heads))
    assert [bound for _, bound in problem.index_bounds] == [TOKENS]
    assert f"[{BATCH}, {QUERIES}, {list_heads}, {COUNT}]" in source


def test_lists_that_all_sequences_share(device):
    *floats, lists = inputs(device)
    assert_sparse(partial(attend, pick=by_index_select), *floats, lists[0])


def test_negative_indices_count_from_the_end(device):
    *floats, lists = inputs(device)
    assert_sparse(attend, *floats, lists - 7)


def test_padded_lists_of_which_one_is_empty(device):
    def weigh(scores, lists):
        return scores.masked_fill(lists[:, :, :, None] < 0, -math.inf).float().softmax(-1).to(scores.dtype)

    *floats, lists = inputs(device)
    lists[:, :, :, -1], lists[0, 0] = -1, -1
    assert_sparse(partial(attend, weigh=weigh), *floats, lists)


def test_sums_of_products_under_a_causal_mask(device):
    def neighbourhood(q, k, v, lists):
        scores = (q[:, None].float() * F.embedding(lists, k).float()).sum(-1) * 0.3
        is_seen = lists <= torch.arange(len(q), device=q.device)[:, None] + 10
        return (torch.where(is_seen, scores, -math.inf).softmax(1)[..., None] * v[lists]).sum(1).to(q.dtype)

    q, k, v = (torch.randn(each, device=device).bfloat16() for each in [(9, 16), (20, 16), (20, 24)])
    _, source = assert_sparse(neighbourhood, q, k, v, torch.randint(20, (9, 4), device=device))
    assert "float32" not in source


def test_latent_attention_whose_values_are_part_of_its_keys(device):
    def latent(q, cache, lists):
        picked = cache[torch.arange(BATCH)[:, None, None], lists]
        return (q @ picked.mT * 0.2).softmax(-1) @ picked[..., :16]

    q, cache = (torch.randn(each, device=device).bfloat16() for each in [(BATCH, 3, 4, 24), (BATCH, TOKENS, 24)])
    _, source = assert_sparse(latent, q, cache, torch.randint(TOKENS, (BATCH, 3, COUNT), device=device))
    assert "[..., 0:16]" in source


def test_lists_from_a_topk_and_halves_of_one_gathered_tensor(device):
    def chosen(q, both, ranks):
        k, v = both[ranks.topk(COUNT).indices].chunk(2, dim=-1)
        return (q @ k.mT).softmax(-1) @ v

    sizes = (QUERIES, 4, 16), (TOKENS, 32), (QUERIES, TOKENS)
    _, source = assert_sparse(chosen, *(torch.randn(each, device=device).bfloat16() for each in sizes))
    assert "[..., 16:32]" in source


def weighing(weigh):
    return partial(attend, weigh=lambda scores, _: weigh(scores))


def with_other_values(q, k, v, lists):
    return (q @ by_index(k, lists).mT).softmax(-1) @ by_index(v, lists.flip(-1))


def with_the_keys_returned(q, k, v, lists):
    picked = by_index(k, lists)
    return (q @ picked.mT).softmax(-1) @ by_index(v, lists), picked


NEAR_MISSES = {
    "no softmax": weighing(torch.relu),
    "a softmax over the heads": weighing(lambda x: x.softmax(-2)),
    "a bias": weighing(lambda x: (x + torch.arange(COUNT)).softmax(-1)),
    "a cap": weighing(lambda x: x.clamp(max=1e4).softmax(-1)),
    "a negative scale": weighing(lambda x: (x * -1).softmax(-1)),
    "a finite fill": weighing(lambda x: x.masked_fill(torch.arange(COUNT) > 2, -1e4).softmax(-1)),
    "a mask made from the scores": weighing(lambda x: x.masked_fill(x < 0, -math.inf).softmax(-1)),
    "dropout": weighing(lambda x: F.dropout(x.softmax(-1))),
    "other lists for the values": with_other_values,
    "the gathered keys are needed": with_the_keys_returned,
    "work on the gathered keys": partial(attend, pick=lambda table, lists: by_index(table, lists) + 1),
    "another sequence's keys": partial(
        attend, pick=lambda table, lists: table[1 - torch.arange(BATCH)[:, None, None], lists[:, :, 0]].transpose(2, 3)
    ),
    "a list for each channel": partial(
        attend,
        pick=lambda table, lists: table.transpose(1, 2)[:, None].take_along_dim(
            lists[..., None] + torch.arange(16), dim=3
        ),
    ),
    "no gather": lambda q, k, v, _: (q[:, :, 0, 0] @ k[:, :, 0].mT).softmax(-1) @ v[:, :, 0],
}


def test_the_form_that_the_near_misses_vary_is_found():
    assert len(traced_sightings(weighing(lambda x: x.softmax(-1)), *inputs())) == 1


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_sparse_attention_is_left_alone(name):
    assert not traced_sightings(NEAR_MISSES[name], *inputs())

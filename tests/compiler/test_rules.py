"""Each rule's rewrite, stitched into its graph, equals the original in float64 and does less work."""

import random

import pytest
import torch
import torch.nn.functional as F

from burnish.compiler.rules import find_rewrites
from burnish.compiler.stitch import stitch
from burnish.core.graphs import Product
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec
from burnish.core.torch_api import tree_leaves

from support.graphs import trace


def randn(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def products(module):
    return [product for product in map(Product.of, module.graph.nodes) if product]


def flops(module):
    return sum(product.flops for product in products(module))


def rewritten(function, tensors, rule):
    module = trace(function, *tensors)
    rewrites = [rewrite for rewrite in find_rewrites(module.graph, Tf32.NONE) if rewrite.rule == rule]
    assert rewrites, f"{rule} did not apply"
    stitch(module.graph, Plan({each.region.problem.key: each.candidates()[0] for each in rewrites}), Tf32.NONE)
    module.recompile()
    torch.testing.assert_close(module(*tensors), function(*tensors))
    for ours, theirs in zip(tree_leaves(module(*tensors)), tree_leaves(function(*tensors)), strict=True):
        assert TensorSpec.of(theirs).describes(ours)
    return module


def rules_that_apply(function, tensors):
    return [rewrite.rule for rewrite in find_rewrites(trace(function, *tensors).graph, Tf32.NONE)]


LINEAR_STEPS = [
    lambda y, extra: y * 0.5,
    lambda y, extra: y / 3,
    lambda y, extra: -y,
    lambda y, extra: 1 - y,
    lambda y, extra: y + extra,
    lambda y, extra: torch.sub(extra[0], y, alpha=2),
    lambda y, extra: y + extra[..., :1],
    lambda y, extra: y * extra[0, 0, 0],
    lambda y, extra: y + y,
    lambda y, extra: y.clone(),
]


@pytest.mark.parametrize("seed", range(30))
def test_reductions_move_through_random_linear_steps(seed):
    draw = random.Random(seed)
    steps = draw.sample(LINEAR_STEPS, draw.randrange(4))
    reduce, keepdim = draw.choice([torch.sum, torch.mean]), draw.random() < 0.5
    dims = draw.choice([[-1], [1], [0], [0, 1], [1, 2], [0, 1, 2]])
    transpose = draw.random() < 0.3

    def function(x, weight, bias, extra):
        y = F.linear(x, weight, bias)
        for step in steps:
            y = step(y, extra)
        return reduce(y.transpose(1, 2) if transpose else y, dims, keepdim).contiguous()

    tensors = randn((4, 6, 5), (7, 5), (7,), (4, 6, 7))
    assert flops(rewritten(function, tensors, "reduce_through_linear")) <= flops(trace(function, *tensors)) / 4


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: torch.bmm(a, b).sum((0, 2)), [(3, 4, 5), (3, 5, 6)]),
        (lambda a, b: (a @ b).view(4, 3, 2).mean(2), [(4, 5), (5, 6)]),
        (lambda a, b: (a @ b).sum(), [(4, 5), (5, 6)]),
        (lambda a, b, c: ((a @ b) * c).sum(1), [(4, 5), (5, 6), (4, 1)]),
        (lambda a, b, c: (a @ b - a @ c).mean(0), [(4, 5), (5, 6), (5, 6)]),
        (lambda a, b, c: torch.addmm(c, a, b, alpha=2, beta=3).mean(0), [(4, 5), (5, 6), (4, 6)]),
    ],
)
def test_reductions_over_batches_groups_and_two_products(function, shapes):
    tensors = randn(*shapes)
    assert flops(rewritten(function, tensors, "reduce_through_linear")) <= flops(trace(function, *tensors)) / 2


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: (a @ b).relu().sum(1),
        lambda a, b, c: ((a @ b) * c).sum(1),
        lambda a, b, c: (1 / (a @ b)).sum(1),
        lambda a, b, c: torch.div(c[0], a @ b).sum(1),
        lambda a, b, c: (lambda y: (y * y).sum(1))(a @ b),
        lambda a, b, c: (lambda y: (y, y.sum(1)))(a @ b),
        lambda a, b, c: (a @ b).view(3, 8).sum(1),
    ],
)
def test_a_reduction_stays_behind_what_is_not_linear_or_is_needed_in_full(function):
    assert rules_that_apply(function, randn((4, 5), (5, 6), (6,))) == []


@pytest.mark.parametrize(
    ("function", "shapes", "least_flops"),
    [
        (lambda a, b, c: a @ b @ c, [(40, 30), (30, 50), (50, 2)], 2 * (30 * 50 * 2 + 40 * 30 * 2)),
        (lambda a, b, c: a @ (b @ c), [(2, 30), (30, 50), (50, 40)], 2 * (2 * 30 * 50 + 2 * 50 * 40)),
        (lambda a, b, c: (a @ b).T @ c, [(40, 30), (30, 50), (40, 2)], 2 * (30 * 40 * 2 + 50 * 30 * 2)),
        (lambda a, b, c: a @ b @ c, [(3, 40, 4), (3, 4, 40), (3, 40, 4)], 2 * 3 * 2 * 40 * 4 * 4),
        (lambda a, b, c, d: a @ b @ c @ d, [(20, 20)] * 3 + [(20, 2)], 2 * 3 * 20 * 20 * 2),
        (
            lambda x, w, b, v, c: F.linear(F.linear(x, w, b), v, c),
            [(5, 20, 4), (64, 4), (64,), (4, 64), (4,)],
            2 * (4 * 64 * 4 + 100 * 4 * 4 + 64 * 4),
        ),
    ],
)
def test_chains_take_the_cheapest_order(function, shapes, least_flops):
    assert flops(rewritten(function, randn(*shapes), "reorder_chain")) <= least_flops


def test_a_chain_in_its_best_order_is_left_alone():
    assert rules_that_apply(lambda a, b, c: a @ b @ c, randn((2, 30), (30, 50), (50, 40))) == []


@pytest.mark.parametrize(
    "use",
    [
        lambda q, k, v: (q, k, v),
        lambda q, k, v: (q.view(2, 6, 2, 4).transpose(1, 2).softmax(-1).contiguous(), k.flatten().cumsum(0), v.sum()),
    ],
)
def test_products_that_share_an_input_become_one(use):
    def function(x, a, b, c, bias):
        q = F.linear(x, a, bias)
        early = q.amax()  # a reader that stands before the other products
        return early, use(q, F.linear(x, b), x @ c)

    module = rewritten(function, randn((2, 6, 5), (8, 5), (3, 5), (5, 4), (8,)), "merge_products")
    assert [product.sizes for product in products(module)] == [(1, 12, 15, 5)]


def test_products_are_not_merged_if_one_needs_the_other_or_they_meet():
    assert "merge_products" not in rules_that_apply(lambda x, w: x @ (x @ w).relu(), randn((4, 4), (4, 4)))
    assert rules_that_apply(lambda x, g, u: F.silu(x @ g) * (x @ u), [torch.randn(4, 4) for _ in range(3)]) == []

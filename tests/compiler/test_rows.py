"""Regions of a graph with symbolic sizes. Their "kernels" here are their own references."""

import pytest
import torch
import torch.nn.functional as F

from burnish.compiler.buckets.ladders import Ladder, at_rows, family_of
from burnish.compiler.buckets.rows import stitch_rows
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32

from support.plans import edited
from support.rows import row_regions, symbolic

WIDTH = 8


def inputs(batch, length):
    return [torch.randn(shape) for shape in [(batch, length, WIDTH), (WIDTH, WIDTH), (WIDTH,), (length, WIDTH)]]


def residuals(x, weight, bias, positions):
    for _ in range(2):
        x = x + F.linear(F.linear(x, weight, bias).relu(), weight) * bias.view(1, 1, -1)
    return x


def read_twice(x, weight, bias, positions):
    flat = x.flatten(0, 1) @ weight
    shaped = flat.view(x.shape)
    return flat, shaped, shaped.tanh() * x[..., :1], F.linear(shaped, weight)


CASES = {
    "residuals": (residuals, ["relu", "mul add"] * 2),
    "results that are read twice": (read_twice, ["tanh mul", ""]),
    "an operand that repeats along the rows": (lambda x, w, b, p: F.linear(x, w).relu() + p, ["relu"]),
    "a size as a number": (lambda x, w, b, p: F.linear(x, w).relu() / x.shape[1], ["relu"]),
    "a softmax across rows": (lambda x, w, b, p: F.linear(x, w).softmax(1), [""]),
    "a sum over the rows": (lambda x, w, b, p: p.T @ F.linear(p, w), [""]),
    "columns that vary": (lambda x, w, b, p: w @ p.T, []),
    "rows whose distance varies": (lambda x, w, b, p: F.linear(x[:, 0], w), []),
    "a result as the weight": (lambda x, w, b, p: p @ (w @ w.T).relu(), ["relu", ""]),
}


@pytest.mark.parametrize("case", CASES)
def test_only_work_that_keeps_rows_apart_is_replaced_and_it_is_right_at_any_size(case):
    function, epilogues = CASES[case]
    module = symbolic(function, example := inputs(3, 5), (3, 5))
    problems = [region.problem for region in row_regions(module, example)]
    assert [" ".join(problem.title.split()[2:]) for problem in problems] == epilogues
    plan = Plan.of((each, edited(each)) for each in problems)
    module = symbolic(function, example, (3, 5))
    assert stitch_rows(module.graph, plan, Tf32.NONE) == set(map(family_of, problems))
    assert sum("burnish" in str(node.target) for node in module.graph.nodes) == len(problems)
    module.recompile()
    for sizes in [(3, 5), (2, 7), (9, 4)]:
        tensors = inputs(*sizes)
        torch.testing.assert_close(module(*tensors), function(*tensors))


def test_a_call_takes_the_lowest_kernel_that_holds_its_rows_in_the_layout_it_was_built_for():
    tensors = [torch.randn(5, WIDTH), torch.randn(WIDTH, WIDTH)]
    (region,) = row_regions(symbolic(torch.mm, tensors, (5,)), tensors)
    problems = tuple(at_rows(region.problem, rows) for rows in (4, 16))
    marked = "assert inputs[0].is_contiguous() and inputs[0].data_ptr() % 16 == 0; results[0] += {}"
    op = Ladder(
        problems, tuple(edited(each, marked.format(len(each.outputs[0].empty("meta")))) for each in problems)
    ).op()
    for rows, mark in [(1, 4), (4, 4), (5, 16), (16, 16), (17, 0), (0, 0)]:
        for x in (torch.randn(rows, WIDTH), torch.randn(rows * 2 * WIDTH + 1)[1:].view(rows, 2 * WIDTH)[:, ::2]):
            torch.testing.assert_close(op(x, tensors[1])[0], x @ tensors[1] + mark)

import torch
import torch.nn.functional as F

from burnish.compiler.constants import place_constants
from burnish.compiler.partition import partition
from burnish.core.precision import Tf32

from support.graphs import meta, trace


def regions(function, *tensors):
    return [site.regions[0] for site in partition(trace(function, *tensors).graph, Tf32.NONE)]


def titles(function, *tensors):
    return [region.problem.title for region in regions(function, *tensors)]


def test_equal_blocks_have_one_key_and_other_strides_another():
    def blocks(x, a, b, c):
        return ((x @ a).relu() @ b).relu() @ c.T.contiguous().T

    first, second, third = regions(lambda *tensors: blocks(*tensors).relu(), *(meta(8, 8) for _ in range(4)))
    assert first.problem.key == second.problem.key != third.problem.key


def test_a_region_runs_from_its_text():
    x, weight = torch.randn(2, 3, 4), torch.randn(5, 4)
    (region,) = regions(lambda x, w: F.linear(x, w).clamp(max=float("inf")) + 1, x, weight)
    (result,) = region.problem.load()(x.view(6, 4), weight.T)
    torch.testing.assert_close(result, F.linear(x, weight) + 1)


def test_gated_products_are_one_region_with_one_output():
    (region,) = regions(lambda x, g, u: F.gelu(F.linear(x, g)) * F.linear(x, u), meta(2, 8, 4), meta(6, 4), meta(6, 4))
    assert (len(region.inputs), len(region.outputs), region.problem.cost.flops) == (3, 1, 2 * 2 * 16 * 6 * 4)


def test_the_later_product_takes_the_op_that_joins_two():
    assert titles(lambda a, b, c, d: a @ b + c @ d, *(meta(4, 4) for _ in range(4))) == ["fp32 4x4x4", "fp32 4x4x4 add"]


def test_an_epilogue_stops_where_a_path_leaves_and_comes_back():
    def function(x, w):
        y = (x @ w) * 2
        return y - y.amax(1, keepdim=True)

    assert titles(function, meta(4, 5), meta(5, 6)) == ["fp32 4x6x5 mul"]


def test_the_start_of_a_norm_stays_with_its_reduction():
    def function(x, w, residual):
        y = x @ w + residual
        return y, y.float() * y.float().square().mean(-1, keepdim=True).rsqrt()

    (region,) = regions(function, *(meta(8, 8, dtype=torch.bfloat16) for _ in range(3)))
    assert [spec.dtype for spec in region.problem.outputs] == [torch.bfloat16]


def test_a_broadcast_that_grows_the_result_is_not_an_epilogue():
    assert titles(lambda x, w, b: (x @ w).unsqueeze(1) + b, meta(4, 5), meta(5, 6), meta(3, 6)) == ["fp32 4x6x5"]


def test_attention_is_one_region():
    (title,) = titles(lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v, *(meta(2, 8, 4) for _ in range(3)))
    assert title.startswith("fp32 2x8x8x4 2x8x4x8")


def test_attention_that_the_template_declines_is_left_whole_to_inductor():
    def function(q, k, v):
        weights = (q @ k.mT / 2).softmax(-1)
        return weights @ v, weights

    assert titles(function, *(meta(2, 8, 4) for _ in range(3))) == []


def test_float64_and_empty_products_are_left_alone():
    assert titles(torch.mm, *(meta(4, 4, dtype=torch.float64) for _ in range(2))) == []
    assert titles(torch.mm, meta(0, 4), meta(4, 4)) == []


def test_a_scalar_on_the_cpu_does_not_end_an_epilogue():
    def function(a, b):
        return torch.minimum(a @ b, torch.tensor(0.25)).tanh()

    module = trace(function, meta(8, 8), meta(8, 8))
    place_constants(module.graph)
    (site,) = partition(module.graph, Tf32.NONE)
    assert site.regions[0].problem.title == "fp32 8x8x8 minimum tanh"
    assert site.regions[0].inputs[-1].args == ([], 0.25)

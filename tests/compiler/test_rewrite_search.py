"""What the search offers: how much work it removes, where it stops, and that the judge accepts it."""

import pytest
import torch
import torch._inductor.lowering  # Inductor's decomposition of max pooling needs it
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from burnish.compiler.rules import find_rewrites
from burnish.compiler.rules.search import search
from burnish.compiler.stitch import stitch
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec
from burnish.judge.checks import check_on_drawn_inputs
from burnish.judge.settings import permitting

from support.graphs import meta, trace

aten = torch.ops.aten

IMAGE, KERNEL, CHANNEL = (4, 16, 24, 24), (16, 16, 3, 3), (16,)


def norm(y, mean, weight):
    return F.batch_norm(y, mean, weight.abs() + 1, weight, mean)


def last_token(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down)[:, -1].contiguous()


# A function, its inputs' shapes, and the most that may be left of its products' and convolutions' arithmetic.
CASES = {
    "mean over space": (lambda x, w, b: F.conv2d(x, w, b, padding=1).mean((2, 3)), [IMAGE, KERNEL, CHANNEL], 1 / 500),
    "transposed, after a norm": (
        lambda x, w, m, g: F.adaptive_avg_pool2d(norm(F.conv_transpose2d(x, w, m, 2, 1, 1), m, g), 1),
        [IMAGE, KERNEL, CHANNEL, CHANNEL],
        1 / 500,
    ),
    "mean over depth": (
        lambda x, w: F.conv_transpose3d(x, w, padding=1).mean(2),
        [(2, 8, 16, 8, 8), (8, 16, 3, 3, 3)],
        1 / 16,
    ),
    "flattened": (lambda x, w: F.conv2d(x, w, groups=4).flatten(2).mean(2), [IMAGE, (16, 4, 3, 3)], 1 / 400),
    "mean over the batch": (lambda x, w: F.conv2d(x, w).mean(0), [IMAGE, KERNEL], 1 / 4),
    "sum over channels": (lambda x, w, b: F.conv2d(x, w, b).sum(1), [IMAGE, KERNEL, CHANNEL], 1 / 16),
    "pool": (lambda x, w, b: F.avg_pool2d(F.conv2d(x, w, b, padding=1), 2), [IMAGE, KERNEL, CHANNEL], 4 / 9),
    "pool in 1-D": (lambda x, w: F.avg_pool1d(F.conv1d(x, w, padding=2), 4), [(4, 16, 64), (16, 16, 5)], 2 / 5),
    "pool after one tap": (lambda x, w: F.avg_pool2d(F.conv2d(x, w), 2), [IMAGE, (64, 16, 1, 1)], 1 / 4),
    "pool that undoes a stride": (
        lambda x, w: F.avg_pool2d(F.conv_transpose2d(x, w, stride=2, padding=1) * 0.5, 2),
        [IMAGE, KERNEL],
        4 / 9,
    ),
    "pooled features": (lambda x, w: F.avg_pool1d(F.linear(x, w)[:, None], 4), [(64, 32), (128, 32)], 1 / 4),
    "last token": (last_token, [(4, 32, 16), (64, 16), (16, 64)], 1 / 32),
    "crop": (lambda x, w: F.conv2d(x, w).relu()[:, :4, 2:8].contiguous(), [IMAGE, KERNEL], 1 / 14),
    "mean, then a new order": (lambda a, b, c: (a @ b @ c).mean(1), [(64, 32), (32, 48), (48, 64)], 1 / 64),
    "diagonal on the left": (lambda d, b: torch.diag(d) @ b, [(64,), (64, 48)], 0),
    "diagonals on the right": (lambda a, d: a @ torch.diag_embed(d), [(3, 48, 64), (3, 64)], 0),
    "max pool": (lambda x, b: F.max_pool2d((x + b).tanh(), 3, 2, 1), [IMAGE, (16, 1, 1)], 0),
    "minimum": (lambda x: (1 - x.sigmoid()).min(1).values, [IMAGE], 0),
}


def randn(shapes, dtype=torch.float64, device="cpu"):
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def offered(function, *tensors, tf32=Tf32.NONE):
    return find_rewrites(trace(function, *tensors).graph, tf32)


def stitched(function, tensors):
    module = trace(function, *tensors)
    rewrites = find_rewrites(module.graph, Tf32.NONE)
    assert rewrites
    stitch(module.graph, Plan({each.region.problem.key: each.candidates()[0] for each in rewrites}), Tf32.NONE)
    module.recompile()
    torch.testing.assert_close(module(*tensors), function(*tensors))
    assert TensorSpec.of(function(*tensors)).describes(module(*tensors))
    return module


def flops(function, tensors):
    with FlopCounterMode(display=False) as counter:
        function(*tensors)
    return counter.get_total_flops()


@pytest.mark.parametrize("name", CASES)
def test_the_first_candidate_removes_the_work(name):
    function, shapes, share = CASES[name]
    tensors = randn(shapes)
    assert flops(stitched(function, tensors), tensors) <= share * flops(function, tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_judge_accepts_every_candidate(name, dtype, device):
    function, shapes, _ = CASES[name]
    (rewrite,) = offered(function, *randn(shapes, dtype, device))
    for candidate in rewrite.candidates():
        with permitting(Tf32.NONE):  # as it was offered
            found = check_on_drawn_inputs(rewrite.region.problem, candidate, candidate.load(), torch.device(device))
        assert found.fault is None, candidate.source


def test_a_sum_over_channels_passes_a_scale_for_each_channel():
    function = lambda x, w, m, g: norm(F.conv2d(x, w, m), m, g).sum(1)  # noqa: E731
    tensors = randn([IMAGE, KERNEL, CHANNEL, CHANNEL])
    assert flops(stitched(function, tensors), tensors) == flops(function, tensors) / 16


def test_a_monotone_op_runs_on_the_pooled_values():
    module = stitched(lambda x: F.max_pool2d(x.tanh(), 2), randn([IMAGE]))
    (tanh,) = module.graph.find_nodes(op="call_function", target=aten.tanh.default)
    assert tanh.meta["val"].shape == (4, 16, 12, 12)


def test_one_tap_is_a_product_only_where_channels_lie_last_and_no_tf32_is_lost():
    x, weight = randn([IMAGE, (32, 16, 1, 1)], torch.float32)
    last = x.contiguous(memory_format=torch.channels_last)
    assert not stitched(F.conv2d, [last, weight]).graph.find_nodes(op="call_function", target=aten.convolution.default)
    assert offered(F.conv2d, x, weight) == offered(F.conv2d, last, weight, tf32=Tf32.CUDNN) == []


def test_a_result_keeps_its_channels_last():
    x, weight = randn([IMAGE, KERNEL])
    stitched(lambda x, w: F.avg_pool2d(F.conv2d(x, w), 2), [x.contiguous(memory_format=torch.channels_last), weight])


def test_different_forms_are_candidates_of_one_region():
    (rewrite,) = offered(lambda x, w: F.avg_pool2d(F.conv2d(x, w), 2), meta(*IMAGE), meta(*KERNEL))
    assert {form.steps[0] for form in rewrite.forms} == {"pool_before_convolution", "pool_into_kernel"}
    assert len({candidate.name for candidate in rewrite.candidates()}) == len(rewrite.forms)


def test_a_region_holds_only_what_changes():
    def function(x, w, mean, variance):
        return F.batch_norm(F.conv2d(x * 2, w), mean, variance).mean((2, 3))

    (rewrite,) = offered(function, meta(*IMAGE), meta(*KERNEL), meta(16), meta(16))
    ops = [node.target for node in rewrite.region.nodes]
    assert aten.sqrt.default not in ops and ops[0] is aten.convolution.default


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.conv2d(x, w).relu().mean((2, 3)),
        lambda x, w: F.avg_pool2d(F.conv2d(x, w), 3, 2, padding=1),
        lambda x, w: F.conv2d(x, w).amax(1),
        lambda x, w: (lambda y: (y, y[:, 0]))(F.conv2d(x, w)),
        lambda x, w: F.conv2d(x, w)[:, 0].as_strided((4, 4), (1, 500)),
        lambda x, w: F.max_pool2d(x.tanh(), 2, return_indices=True),
        lambda x, w: F.max_pool2d(F.gelu(x), 2),
        lambda x, w: x.sqrt().amax(1),
        lambda x, w: F.max_pool1d(F.linear(x.flatten(1)[:, :16], w[..., 0, 0])[:, None], 2),
        lambda x, w: x.view(4, -1).view(4, 1, 96, 96).amax(3),
        lambda x, w: (x * w[0, 0, 0, 0]).amax(1),
        lambda x, w: x.tanh()[:, 0],  # Inductor computes only the slice as it is
    ],
)
def test_nothing_is_offered_that_is_wrong_or_gains_nothing(function):
    assert offered(function, meta(*IMAGE), meta(*KERNEL)) == []


def test_a_large_graph_s_equal_layers_are_searched_once_and_always_alike():
    def function(x, w, m, g):
        for _ in range(120):
            x = x * F.linear(norm(F.conv2d(x, w, m), m, g).mean((2, 3)), w[..., 0, 0]).sigmoid()[..., None, None]
        return x

    graph = trace(function, meta(*IMAGE), meta(*KERNEL), meta(16), meta(16)).graph
    runs = []
    for _ in range(2):
        search.cache_clear()
        rewrites = find_rewrites(graph, Tf32.NONE)
        runs.append((search.cache_info().misses, [(each.region, each.forms[0].steps) for each in rewrites]))
    assert len(graph.nodes) > 2000 and len(runs[0][1]) == 120
    assert runs[0][1] == runs[1][1]
    assert runs[0][0] <= 6

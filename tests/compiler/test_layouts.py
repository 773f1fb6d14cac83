"""A network runs channels-last inside, and nothing outside can tell."""

import random

import pytest
import torch
import torch._inductor.lowering  # Inductor's decomposition of max pooling needs it
import torch.nn.functional as F
from torch import nn

from burnish.codegen.conv import propose
from burnish.compiler.dropin import dropin
from burnish.compiler.layouts import choose_layouts
from burnish.compiler.partition import partition
from burnish.compiler.variants import Variant
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec
from burnish.core.torch_api import tree_leaves
from burnish.judge.model_checks import check_models
from burnish.judge.workload import Workload

from support import interpreter
from support.graphs import HOPPER, trace
from support.plans import captured_plan

aten = torch.ops.aten


def conv(x, weight):
    return F.conv2d(x, weight, padding=1)


def laid_out(function, *tensors):
    """The module, after a check that every node's fake strides, and the results, are the real ones."""
    module = trace(function, *tensors)
    choose_layouts(module.graph)
    module.graph.lint()
    module.recompile()
    real = torch.fx.Interpreter(module, garbage_collect_values=False)
    results = tree_leaves(real.run(*tensors))
    for node in module.graph.find_nodes(op="call_function", target=aten.convolution.default):
        assert TensorSpec.of(node.meta["val"]).describes(real.env[node])
    for result, expected in zip(results, tree_leaves(function(*tensors)), strict=True):
        torch.testing.assert_close(result, expected, atol=1e-3, rtol=1e-3)
        assert TensorSpec.of(expected).describes(result)
    return module


def channels_last(module):
    """Of each convolution's input."""
    nodes = module.graph.find_nodes(op="call_function", target=aten.convolution.default)
    return [node.args[0].meta["val"].stride(1) == 1 for node in nodes]


def tensors():
    return torch.randn(2, 8, 8, 8), torch.randn(8, 8, 3, 3) / 8


BETWEEN = {
    "norms": lambda y: F.group_norm(F.batch_norm(y, None, None, training=True), 2).relu(),
    "pool": lambda y: F.max_pool2d(y, 3, 1, 1),
    "residual": lambda y: y + y.sigmoid(),
    "pad and crop": lambda y: F.pad(y, (1, 1))[..., 2:],
    "gate": lambda y: y * y.mean((2, 3), keepdim=True),
    "split and join": lambda y: torch.cat(y.chunk(2, 1)[::-1], 1),
}
OTHERS = {
    "shuffle": lambda y: y.view(2, 2, 4, 8, 8).transpose(1, 2).reshape(y.shape),
    "flatten": lambda y: y.flatten(1).softmax(1).view(y.shape),
    "strides are read": lambda y: y + y.as_strided((8,), (3,)),
    "sort": lambda y: y.sort(1).values,
    "bits": lambda y: y + y.contiguous().view(torch.int16)[..., :1].sign() * 0,
}


@pytest.mark.parametrize("name", BETWEEN)
def test_channels_stay_last_from_one_convolution_to_the_next(name):
    module = laid_out(lambda x, w: conv(BETWEEN[name](conv(x, w)), w), *tensors())
    assert channels_last(module) == [False, True]


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_keep_their_values_and_their_outputs_strides(seed):
    draw = random.Random(seed)
    steps = [draw.choice([*BETWEEN.values(), *OTHERS.values()]) for _ in range(4)]
    tapped = draw.randrange(4)

    def network(x, weight):
        outputs = []
        for index, step in enumerate(steps):
            x = step(conv(x.tanh(), weight))
            outputs += [x, x[:, 1::2]] * (index == tapped)
        return *outputs, x.flatten(1)

    laid_out(network, *tensors())


def test_outputs_that_share_memory_still_do():
    def function(x, weight):
        y = conv(x, weight).relu()
        return y, y[:, 2], conv(y, weight)

    whole, part, _ = laid_out(function, *tensors())(*tensors())
    assert whole[:, 2].data_ptr() == part.data_ptr()


def test_random_work_keeps_its_layout_so_that_both_forms_of_dropout_give_the_same_regions():
    def function(x, weight):
        return conv(torch.native_dropout(conv(conv(x, weight), weight), 0.5, True)[0], weight)

    module = trace(function, *tensors())
    choose_layouts(module.graph)
    assert channels_last(module) == [False, True, False]


def test_a_lone_convolution_is_left_as_it_is():
    module = laid_out(lambda x, w: conv(x, w).relu(), *tensors())
    assert not module.graph.find_nodes(op="call_function", target=aten.clone.default)


def test_the_change_of_layout_is_part_of_the_first_kernel():
    module = laid_out(lambda x, w: conv(F.max_pool2d(conv(x, w).relu(), 2), w).relu(), *tensors())
    first, _ = (site.regions[0] for site in partition(module.graph, Tf32.NONE))
    assert [spec.strides for spec in first.problem.outputs] == [(128, 1, 32, 8)]
    assert interpreter.check(first.problem, propose.candidates(first.nodes, Tf32.NONE, HOPPER)[0]).fault is None


def test_a_plan_s_regions_get_channels_last_through_inductor():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1), nn.ReLU()]
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 8, 8)
    with torch.no_grad(), Workload(model, (x,), {}) as workload:
        _, plan = captured_plan(workload, "assert inputs[0].shape[1] == 3 or inputs[0].stride(1) == 1")
        fast = dropin(model, Variant(model, plan).forward)
        assert check_models(workload, {"": fast}).comparisons[""].fault is None
        assert len(plan.winners) == 3 and fast(x).is_contiguous()

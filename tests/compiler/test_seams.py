"""No region of a backward has Inductor store what it would have fused: timed alone, that would look like a gain."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from burnish.codegen.build import build
from burnish.codegen.matmul.tiling import Tiling
from burnish.compiler.capture import capture
from burnish.compiler.conditions import conditions
from burnish.compiler.partition import partition
from burnish.core.graphs import Product
from burnish.core.precision import Tf32
from burnish.judge.lease import Lease
from burnish.judge.workload import Workload

from support import interpreter
from support.graphs import HOPPER, kernel, matmul_region

ROWS, WIDTH, INNER = 512, 32, 1024


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down, self.scale = nn.Linear(INNER, WIDTH, bias=False), nn.Parameter(torch.ones(INNER))
        self.middle = middle

    def forward(self, x):
        return self.down(self.middle(self, x))


def normed(block, x):
    wide = block.up(x).float()
    return block.scale * (wide * wide.square().mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)


MIDDLES = {
    "gelu": lambda block, x: F.gelu(block.up(x)),
    "swiglu": lambda block, x: F.silu(block.gate(x)) * block.up(x),
    "norm": normed,
}


def backward_sites(model, *args):
    cpu = torch.device("cpu")
    with conditions(cpu), Workload(model.bfloat16(), args, {}, train=True) as workload:
        _, backward = capture(workload, Lease(cpu)).graphs
    return partition(backward.module.graph, Tf32.NONE)


def block_sites(case):
    return backward_sites(Block(MIDDLES[case]), torch.randn(2, ROWS // 2, WIDTH).bfloat16())


def wide_tensors(sites):
    specs = (spec for site in sites for spec in (*site.regions[0].problem.inputs, *site.regions[0].problem.outputs))
    return [spec for spec in specs if spec.nbytes >= 4 * ROWS * INNER]


@pytest.mark.parametrize(("case", "loads", "stores"), [("gelu", 1, 1), ("swiglu", 2, 2)])
def test_an_activations_derivative_is_computed_in_the_epilogue(case, loads, stores, device):
    sites = block_sites(case)
    site = max(sites, key=lambda each: len(each.regions[0].nodes))
    region = site.regions[0]
    assert any(map(Product.of, region.nodes)) and not wide_tensors(sites)
    assert (len(region.inputs) - 2, len(region.outputs)) == (loads, stores)
    assert interpreter.check(region.problem, kernel(region, Tiling("tiled", 128, 128, 32, 8, 2)), device).fault is None
    first = site.template.propose(region.nodes, Tf32.NONE, HOPPER)[0]
    assert not any(each.objection(HOPPER) for each in build(first, region.problem.inputs, HOPPER.arch))


def test_a_triangles_mask_is_computed_in_the_epilogue(device):
    a, b = (torch.empty(48, 48, device=device) for _ in range(2))
    region = matmul_region(lambda a, b: (a @ b).triu(), a, b)
    assert all(spec.dtype is not torch.bool for spec in region.problem.inputs)
    assert interpreter.check(region.problem, kernel(region, Tiling("tiled", 32, 32, 32, 4, 2)), device).fault is None


def test_a_norms_backward_has_no_float32_between_regions():
    sites = block_sites("norm")
    assert len(sites) >= 3 and not wide_tensors(sites)


def test_the_backward_of_cross_entropy_reads_the_logits_as_they_were_saved(device):
    class Head(nn.Linear):
        def forward(self, x, labels):
            return F.cross_entropy(super().forward(x).float().view(ROWS, INNER), labels)

    x, labels = torch.randn(2, ROWS // 2, WIDTH).bfloat16(), torch.randint(INNER, (ROWS,))
    sites = backward_sites(Head(WIDTH, INNER, bias=False), x, labels)
    (site,) = (each for each in sites if not any(map(Product.of, each.regions[0].nodes)))
    assert not wide_tensors(sites)
    first = site.template.propose(site.regions[0].nodes, Tf32.NONE, HOPPER)[0]
    assert interpreter.check(site.regions[0].problem, first, device).fault is None

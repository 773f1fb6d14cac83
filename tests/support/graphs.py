"""Regions and kernels from plain functions, without Dynamo."""

import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from burnish.codegen.matmul import match
from burnish.codegen.matmul.render import render
from burnish.codegen.matmul.spec import describe
from burnish.compiler.regions import Region
from burnish.core.device import Card
from burnish.core.graphs import Product, share_views
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

HOPPER = Card("sm_90", 90, 132, 232448, 50 << 20)
CARDS = [
    Card("sm_80", 80, 108, 166912, 40 << 20),
    Card("sm_86", 86, 84, 101376, 6 << 20),
    Card("sm_89", 89, 128, 101376, 72 << 20),
    HOPPER,
    Card("sm_100", 100, 148, 232448, 126 << 20),
    Card("sm_120", 120, 170, 101376, 96 << 20),
]


def trace(function, *tensors):
    module = make_fx(lambda *args: function(*args), select_decomp_table(), tracing_mode="fake")(*tensors)
    module.graph.eliminate_dead_code()
    share_views(module.graph)
    return module


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def matmul_region(function, *tensors, tf32=False):
    """The region of the first product, with its partner if it has one."""
    products = [product for product in map(Product.of, trace(function, *tensors).graph.nodes) if product]
    other = match.partner(products[0], products)
    return Region(
        tuple(match.with_epilogue([products[0], other] if other else products[:1])),
        Tf32.PRODUCTS if tf32 else Tf32.NONE,
    )


def kernel(region, tiling, card=HOPPER):
    return Candidate(str(tiling), "kernel", render(describe(region.nodes, bool(region.tf32)), tiling, card))

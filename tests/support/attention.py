"""Attention written in plain PyTorch, and its regions and kernels."""

import math
import re
from dataclasses import replace

import pytest
import torch

from burnish.codegen.attention import propose
from burnish.codegen.attention.backward.pairs import pairs_in
from burnish.codegen.attention.backward.space import Tiling as BackwardTiling
from burnish.codegen.attention.offsets import descriptor
from burnish.codegen.attention.render import render
from burnish.codegen.attention.tiling import Tiling
from burnish.codegen.sizes import next_power_of_2
from burnish.compiler.joint import splice_references
from burnish.compiler.partition import partition
from burnish.compiler.regions import Region
from burnish.core.nouns import Candidate
from burnish.core.precision import Tf32

from support.graphs import HOPPER, trace


def repeated(x, heads):
    """Each key head once for every query head of its group."""
    batch, own, length, size = x.shape
    return x[:, :, None].expand(batch, own, heads // own, length, size).reshape(batch, heads, length, size)


def attend(change=lambda scores: scores):
    """Over [batch, heads, length, size]. `change` takes the scaled scores and any further arguments."""

    def function(q, k, v, *sides):
        scores = change(q @ repeated(k, q.shape[1]).mT / math.sqrt(q.shape[-1]), *sides)
        weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)
        return (weights @ repeated(v, q.shape[1])).transpose(1, 2).contiguous()

    return function


def distance(scores):
    """How far each key lies behind each query, the last query being at the last key."""
    queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return queries[:, None] + (len(keys) - len(queries)) - keys


def lowest(scores):
    return torch.finfo(scores.dtype).min


def causal(scores):
    return scores.masked_fill(distance(scores) < 0, -math.inf)


def added_causal(scores):
    return scores + torch.where(distance(scores) >= 0, scores.new_zeros(()), lowest(scores))


def window(size):
    return lambda scores: scores.masked_fill((distance(scores) < 0) | (distance(scores) >= size), -math.inf)


def soft_cap(scores):
    return 5 * (scores / 5).tanh()


def alibi(scores):
    slopes = torch.exp2(-torch.arange(1, scores.shape[1] + 1, device=scores.device).float())
    return scores - (slopes[:, None, None] * distance(scores).abs()).to(scores.dtype)


def operands(batch, heads, key_heads, queries, keys, depth, width=None, dtype=torch.float32, device="meta"):
    """As projections leave them: each position's heads lie together."""
    shapes = (queries, heads, depth), (keys, key_heads, depth), (keys, key_heads, width or depth)
    return [torch.empty(batch, *shape, dtype=dtype, device=device).transpose(1, 2) for shape in shapes]


def regions_in(graph, tf32=Tf32.NONE):
    return [site.regions[0] for site in partition(graph, tf32) if site.template is propose.TEMPLATE]


def region_of(function, *tensors, tf32=Tf32.NONE):
    (region,) = regions_in(trace(function, *tensors).graph, tf32)
    return region


def small_kernel(region, **settings):
    """With tiles so small that a quick test has several, skipping and using descriptors wherever it can."""
    attention = propose.describe(region.nodes)
    depth, width = (max(16, next_power_of_2(size)) for size in (attention.depth, attention.width))
    tiling = Tiling(16, 16, depth, width, 4, 2, arithmetic="tf32x3" if attention.dtype is torch.float32 else "")
    tiling = replace(tiling, **{"tma": True} | settings)
    can_describe = all(descriptor(attention, each) for each in (attention.match.key, attention.match.value))
    has_tma = not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] >= 9
    skip = settings.get("skip", True) and attention.mask is not None
    tiling = replace(tiling, tma=tiling.tma and can_describe and has_tma, skip=skip)
    return Candidate(str(tiling), "kernel", render(attention, tiling, HOPPER))


def team_kernel(region, device="cpu", processors=3, **settings):
    """On few processors, so that a program takes several tiles. For a CPU, Gluon's imports become the model's."""
    attention = propose.describe(region.nodes)
    size = max(64, next_power_of_2(attention.depth))
    tiling = Tiling(128, 64, size, size, 8, 2, tma=True, skip=attention.band is not None, teams=True, turns=True)
    source = render(attention, replace(tiling, **settings), replace(HOPPER, processors=processors))
    if device == "cpu":
        source = re.sub(r"(from triton.experimental.*\n)+", "from support.gluon_interpreted import *\n", source)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    return Candidate("teams", "kernel", source)


def joint_graph(function, *tensors, frozen=()):
    """With the gradient of each floating tensor that is not `frozen`, as AOTAutograd makes it."""

    def both(tangent, *primals):
        primals = [each.detach().requires_grad_(is_learnt) for each, is_learnt in zip(primals, learnt, strict=True)]
        result = function(*primals)
        return result, *torch.autograd.grad(result, [each for each in primals if each.requires_grad], tangent)

    learnt = [each.is_floating_point() and index not in frozen for index, each in enumerate(tensors)]
    result = trace(function, *tensors).graph.output_node().args[0].meta["val"]
    tangent = torch.empty(result.shape, dtype=result.dtype, device=tensors[0].device)
    module = trace(both, tangent, *tensors)
    module.graph.find_nodes(op="placeholder")[0].name = "tangents_1"
    return module


def halves_of(function, *tensors, frozen=()):
    """The regions of its attention's forward and backward."""
    graph = joint_graph(function, *tensors, frozen=frozen).graph
    calls = [call for pair in pairs_in(graph) for call in splice_references(pair)]
    return [Region((call, *sorted(call.users)), Tf32.NONE) for call in calls]


def small_backward(region, **settings):
    """As `small_kernel` is for the forward."""
    backward = propose.describe(region.nodes)
    tiling = BackwardTiling(32, 16, 16, 4, 2, "tf32x3" if backward.attention.dtype is torch.float32 else "", True, True)
    tiling = replace(tiling, **settings)
    has_tma = not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] >= 9
    tiling = replace(tiling, tma=tiling.tma and has_tma, skip=tiling.skip and backward.attention.mask is not None)
    return Candidate(str(tiling), "kernel", propose.render(backward, tiling, HOPPER))

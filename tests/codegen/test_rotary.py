"""A projection with its rotary embedding in one kernel: what is found, its values, and its builds."""

import pytest
import torch
import torch.nn.functional as F

from burnish.codegen.build import build
from burnish.codegen.matmul.tiling import Tiling
from burnish.codegen.rotary import propose
from burnish.compiler.capture import capture
from burnish.compiler.partition import partition
from burnish.compiler.stitch import stitch
from burnish.core.device import Card
from burnish.core.inductor_api import copy_module
from burnish.core.nouns import Candidate, Plan
from burnish.core.precision import Tf32
from burnish.judge.lease import Lease
from burnish.judge.workload import Workload

from support import interpreter
from support.graphs import CARDS, HOPPER, trace
from support.models import tiny_llama
from support.plans import edited

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def rotate_half(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotate_slices(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def by_halves(x, cos, sin):
    half = x.shape[-1] // 2
    first, second, cos, sin = x[..., :half].float(), x[..., half:].float(), cos[..., :half], sin[..., :half]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def interleaved(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


FORMS = {"slices": rotate_slices, "chunks": rotate_half, "halves": by_halves, "interleaved": interleaved}


def sites_in(graph):
    return [site for site in partition(graph, Tf32.NONE) if site.template is propose.TEMPLATE]


def sites_of(rotate, batch=2, length=13, heads=3, size=16, hidden=24, dtype=BF16, device="meta", has_bias=False):
    def function(x, weight, bias, cos, sin):
        projected = F.linear(x, weight, bias if has_bias else None).view(batch, length, heads, size)
        return rotate(projected.transpose(1, 2), cos, sin)

    shapes = (batch, length, hidden), (heads * size, hidden), (heads * size,), *[(1, 1, length, size)] * 2
    return sites_in(trace(function, *(torch.empty(shape, dtype=dtype, device=device) for shape in shapes)).graph)


def small_kernel(region):
    spec = propose.described(region.nodes)
    tiling = Tiling("tiled", 16, max(32, spec.run), 32, 4, 3)
    return Candidate(str(tiling), "kernel", propose.render(spec, tiling, HOPPER))


@pytest.mark.parametrize(("dtype", "has_bias"), [(BF16, False), (FP32, True)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, dtype, has_bias, device):
    (site,) = sites_of(FORMS[form], dtype=dtype, device=device, has_bias=has_bias)
    region = site.regions[0]
    assert all(user.op == "output" for user in region.outputs[0].users) and len(site.regions[1].nodes) == 1
    assert interpreter.check(region.problem, small_kernel(region), device).fault is None


DECLINED = {
    "part-of-a-head": lambda x, cos, sin: torch.cat(
        [rotate_slices(x[..., :4], cos[..., :4], sin[..., :4]), x[..., 4:]], -1
    ),
    "halves-of-the-sequence": lambda x, cos, sin: torch.cat([x[:, :, 8:], x[:, :, :8]], 2) * sin,
    "unrotated-is-returned": lambda x, cos, sin: (rotate_slices(x, cos, sin), x),
    "never-joined": lambda x, cos, sin: x[..., :8] * x[..., 8:],
    "joined-with-another": lambda x, cos, sin: torch.cat([x[..., :8], (x[..., 8:] * sin[..., 8:]).cumsum(2)], -1),
}


@pytest.mark.parametrize("case", DECLINED)
def test_what_is_no_rotation_of_pairs_is_declined(case):
    assert sites_of(DECLINED[case], length=16) == []


@pytest.mark.parametrize("size", [8, 24, 256])
def test_pairs_that_no_thread_would_hold_are_declined(size):
    assert sites_of(rotate_slices, size=size) == []


def test_llamas_queries_and_keys():
    model = tiny_llama(head_dim=16)
    with torch.no_grad(), Workload(model, (torch.arange(18).view(2, 9),), {"use_cache": False}) as workload:
        (captured,) = capture(workload, Lease(workload.device)).graphs
    planned, stitched = copy_module(captured.module), copy_module(captured.module)
    stitch(planned.graph, Plan(), Tf32.NONE)
    regions = [site.regions[0] for site in sites_in(planned.graph)]
    assert len(regions) == 2 * model.config.num_hidden_layers
    for region in {each.problem.key: each for each in regions}.values():
        assert interpreter.check(region.problem, small_kernel(region)).fault is None
    plan = Plan({each.problem.key: edited(each.problem) for each in regions})
    assert stitch(stitched.graph, plan, Tf32.NONE) == plan.winners.keys()
    stitched.recompile()
    torch.testing.assert_close(stitched(*captured.inputs), captured.module(*captured.inputs))


def large(form, size, dtype, device="meta"):
    return sites_of(FORMS[form], 4, 1024, 2048 // size, size, 2048, dtype, device)[0].regions[0]


LARGE = [("slices", 64, BF16), ("slices", 128, BF16), ("interleaved", 128, FP16), ("slices", 64, FP32)]


@pytest.mark.parametrize(("form", "size", "dtype"), LARGE, ids=str)
def test_hoppers_first_candidate_is_persistent_and_fits(form, size, dtype):
    region = large(form, size, dtype)
    first = propose.candidates(region.nodes, Tf32.NONE, HOPPER)[0]
    assert "persistent" in first.name
    assert [each.objection(HOPPER) for each in build(first, region.problem.inputs, 90) if each.objection(HOPPER)] == []


def test_every_card_has_candidates():
    assert all(propose.candidates(large("slices", 128, BF16).nodes, Tf32.NONE, card) for card in CARDS)


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "size", "dtype"), LARGE, ids=str)
def test_the_first_candidate_of_each_form_is_right(form, size, dtype):
    region = large(form, size, dtype, "cuda")
    found = propose.candidates(region.nodes, Tf32.NONE, Card.of(torch.device("cuda")))
    for candidate in {each.name.split()[1]: each for each in reversed(found)}.values():
        assert interpreter.check(region.problem, candidate, "cuda").fault is None, candidate.name

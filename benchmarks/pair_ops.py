"""What `burnish ops --bench` does not measure of the triangle, indexer and entmax ops. It prints a JSON row a figure.

compensation  the error of triangle attention's gradients, with and without the output's residual
million       the indexer's time, memory and exactness at 2^20 tokens
launches      the time of each launch in each tiling, to mix the best
template      triangle attention's forward beside what the optimizer makes of its plain form
"""

import argparse
import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

import burnish
from burnish.codegen import triton_api
from burnish.codegen.attention import propose
from burnish.compiler.partition import partition
from burnish.core import inductor_api
from burnish.core.device import Card, resolve_device
from burnish.core.graphs import inputs_of
from burnish.core.precision import Tf32
from burnish.core.tensors import TensorSpec
from burnish.judge.float64 import widen
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer
from burnish.ops.ahead import compile_ahead
from burnish.ops.declaration import Sampler
from burnish.ops.dispatch import objection
from burnish.ops.registration import OPS
from burnish.ops.trial import Trial, drawn_gradients, evaluate
from burnish.ops.triangle_attention.cases import crop
from burnish.ops.triangle_attention.launch import TILINGS

Rows = Iterator[dict[str, Any]]

PROFILED = {"triangle_attention": "crop_768", "triangle_multiplication": "crop_768", "entmax_attention": "dense_4k"}


def distance(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found.double() - exact).norm() / exact.norm())


def compensation(device: torch.device, size: int) -> Rows:
    """Values are centred, and then share a mean, as after a layer with a bias."""
    op = OPS["triangle_attention"].op
    q, k, centred, *rest = op.bound(crop(size)(Sampler.seeded(0, device)))
    for mean in (0, 1):
        args = q, k, centred + mean, *rest
        grads = drawn_gradients(op, args)
        _, *exact = evaluate(op, op.reference, list(map(widen, args)), list(map(widen, grads)))
        for compensates in (False, True):
            kernel = replace(next(each for each in TILINGS if not each.declines(*args)), compensates=compensates).kernel
            found = kernel.backward(grads, kernel.forward(True, *args), *args)
            errors = dict(zip(("dq", "dk", "dv", "dbias"), map(distance, found, exact), strict=True))
            yield {"size": size, "mean_of_values": mean, "compensates": compensates} | errors


def million(device: torch.device, tokens: int) -> Rows:
    """64 queries, spread over the sequence, are checked against float64."""
    shapes = (tokens, 64, 128), (tokens // 4, 128), (tokens, 64)
    q, k, weights = (torch.randn(1, *shape, device=device, dtype=torch.bfloat16) for shape in shapes)
    weights, results = weights.float(), []
    burnish.ops.indexer_topk(q[:, :16384], k[:, :4096], weights[:, :16384], 512, 4)  # which compiles it
    torch.cuda.reset_peak_memory_stats(device)
    timer, before = Timer(device), torch.cuda.memory_allocated(device)
    ms = timer.once(lambda: results.extend(burnish.ops.indexer_topk(q, k, weights, 512, 4))).device_ms
    peak_bytes = torch.cuda.max_memory_allocated(device) - before
    rows = torch.arange(tokens // 64 - 1, tokens, tokens // 64, device=device)
    trial = Trial(OPS["indexer_topk"].op, (q[:, rows], k, weights[:, rows], 512, 0, (rows[None] + 1) // 4))
    found = trial.compare([each[:, rows] for each in results], backward=False)
    yield {"tokens": tokens, "ms": ms, "peak_bytes": peak_bytes, "error": found.error, "fault": found.fault}


def launches(device: torch.device) -> Rows:
    for name, case in PROFILED.items():
        op = OPS[name].op
        compile_ahead(op, [case], every_kernel=True)
        args = op.arguments(case, device)
        for kernel in (each for each in op.kernels if not objection(op, each, args)):
            call = partial(evaluate, op, partial(OPS[name], kernel=kernel.name), args, drawn_gradients(op, args))
            call()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                call()
                torch.cuda.synchronize(device)
            events = (each for each in profile.key_averages() if each.device_time_total)
            ms = [(each.key[:60], each.device_time_total / 1e3) for each in events]
            yield {"name": name, "case": case, "kernel": kernel.name, "ms": ms}


def generated_forwards(tensors: list[torch.Tensor], card: Card) -> dict[str, Any]:
    """The template's first candidates, as calls without arguments."""

    def plain(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor, mask: torch.Tensor) -> Any:
        return (q @ k.mT * q.shape[-1] ** -0.5 + bias).masked_fill(~mask, -math.inf).softmax(-1) @ v

    with FakeTensorMode():
        fakes = [TensorSpec.of(each).empty(each.device) for each in tensors]
    graph = inductor_api.trace(plain, fakes)
    (nodes,) = (site.regions[0].nodes for site in partition(graph, Tf32.NONE) if site.template is propose.TEMPLATE)
    known = dict(zip(graph.find_nodes(op="placeholder"), tensors, strict=True))

    def computed(node: torch.fx.Node) -> Any:
        return known[node] if node in known else node.target(*torch.fx.map_arg(node.args, computed), **node.kwargs)

    inputs = list(map(computed, inputs_of(nodes)))
    return {each.name: partial(each.load(), *inputs) for each in propose.candidates(nodes, Tf32.NONE, card)[:4]}


def template(device: torch.device, size: int) -> Rows:
    *tensors, _ = OPS["triangle_attention"].op.bound(crop(size)(Sampler.seeded(0, device)))
    ours, theirs = partial(burnish.ops.triangle_attention, *tensors), generated_forwards(tensors, Card.of(device))
    with triton_api.compiling_in_parallel():
        for call in theirs.values():
            call()
    times = Timer(device).race(theirs | {"op": ours}, 0.2, with_host=False)
    for name, call in theirs.items():
        figures = {"ms": statistics.median(times[name]), "op_ms": statistics.median(times["op"])}
        yield {"size": size, "candidate": name, "distance": distance(call()[0].view_as(ours()), ours())} | figures


PARTS = {
    "compensation": partial(compensation, size=384),
    "million": partial(million, tokens=2**20),
    "launches": launches,
    "template": partial(template, size=768),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    chosen, gpu = parser.parse_args().parts, resolve_device("cuda")
    for part in chosen:
        with Lease(gpu).hold():
            for row in PARTS[part](gpu):
                print(json.dumps({"part": part, "card": Card.of(gpu).name} | row), flush=True)

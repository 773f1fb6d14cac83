"""The sparse and low-precision attention ops against their aims, on a GPU. See `--help`.

`burnish ops --bench` checks them against float64, which limits its sizes. Here they run at full size, and each result
is compared with that of the contest's first call. Calls are interleaved, with a cold L2 and without host time. An
op's time includes all its preparation: forming teams, sorting entries, narrowing to FP8.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import attention as template
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from burnish import ops
from burnish.codegen import nvrtc, triton_api
from burnish.codegen.attention import propose
from burnish.core.device import Card, resolve_device
from burnish.core.errors import summarize
from burnish.core.precision import Tf32
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer, speedup
from burnish.ops.ahead import META, rehearse
from burnish.ops.attention.declaring import Draw, cudnn, draw_heads
from burnish.ops.block_sparse_attention.cases import loud_and_quiet
from burnish.ops.declaration import Sampler, as_tuple
from burnish.ops.int4_attention.cases import cached
from burnish.ops.int4_attention.reference import dequantize
from burnish.ops.native_sparse_attention.cases import layer
from burnish.ops.registration import OPS
from burnish.ops.sparse_attention.cases import listed
from burnish.ops.trial import drawn_gradients, evaluate
from burnish.search.tuner import software_versions

GROUPS = ("sharing", "native", "skipping", "fp8", "int4", "offloaded", "fla")
RACE_S = 0.2
TEMPLATE_CANDIDATES = 3
LAYERS = 32  # of the model that an offloaded layer stands for

Calls = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class Contest:
    group: str
    case: str
    op: str
    draw: Draw
    aims: dict[str, float | None]
    """By the start of a baseline's name: how many times its speed the shipped kernel should have."""
    rivals: Callable[..., Calls] = field(default=lambda *_: {})
    """From the op's arguments. Its other kernels compete too."""
    training: bool = False

    def arguments(self, device: torch.device) -> tuple[Any, ...]:
        return OPS[self.op].op.bound(self.draw(Sampler.seeded(0, device)))


def dense_rivals(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Calls:
    """cuDNN, and the first candidates of the attention template, each on its own best layout."""
    by_head = [each.transpose(1, 2).contiguous() for each in (q, k, v)]
    case = template.Case("causal", len(q), q.shape[2], k.shape[2], q.shape[1], k.shape[1], q.shape[3])
    region = template.regions_of(case, q.device)[-1]
    tensors = [
        by_head[[*region.inputs[0].graph.find_nodes(op="placeholder")].index(each) - 1] for each in region.inputs
    ]
    found: Calls = {"cudnn": partial(cudnn, *(each.transpose(1, 2) for each in by_head), True, None)}
    for each in propose.candidates(region.nodes, Tf32.NONE, Card.of(q.device))[:TEMPLATE_CANDIDATES]:
        found[f"template {each.name}"] = partial(lambda run: run(*tensors)[0].transpose(1, 2), each.load())
    return found


def cudnn_rival(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Calls:
    return {
        "cudnn": partial(cudnn, *(each.transpose(1, 2).contiguous().transpose(1, 2) for each in (q, k, v)), True, None)
    }


def decoding_rivals(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Calls:
    """PyTorch's kernels, with a group's heads as the queries of one."""
    grouped, k, v = q[:, 0].unflatten(1, (k.shape[2], -1)), *(each.transpose(1, 2).contiguous() for each in (k, v))

    def run(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(grouped, k, v).reshape(q.shape)

    return {
        f"bf16 {each.name}": partial(run, each) for each in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
    }


def unpacked_rivals(q: torch.Tensor, *packed: Any) -> Calls:
    return decoding_rivals(q, dequantize(*packed[:2]), dequantize(*packed[2:4]))


def fla_rival(training: bool, *args: Any) -> Calls:
    op = OPS["native_sparse_attention"].op
    return {"fla": partial(evaluate, op, op.peers[0].load(), args, drawn_gradients(op, args) if training else ())}


def contests() -> Iterator[Contest]:
    for kept, aim in ((0.8, 1.5), (0.0, 0.95)):
        for case, draw in {
            "2048 of 64K tokens, groups of 16": listed(1, 8192, 65536, 32, 2, 128, 2048, kept=kept),
            "16 pages of 64, groups of 8": listed(1, 16384, 65536, 32, 4, 128, 16, 64, kept),
            "16 pages of 64, groups of 8, FP8": listed(1, 16384, 65536, 32, 4, 128, 16, 64, kept, fp8=True),
        }.items():
            yield Contest("sharing", f"{case}, {kept:.0%} kept", "sparse_attention", draw, {"one-query": aim})
    native = partial(Contest, op="native_sparse_attention")
    for group in (1, 4, 16):
        draw = layer(1, 65536, 4 * group, 4, 128)
        yield native("native", f"64K, groups of {group}", draw=draw, aims={"one-query": 1.5 if group <= 4 else None})
    for training in (False, True):
        rivals = partial(fla_rival, training)
        yield native("fla", "64K, groups of 16", draw=draw, aims={"fla": 1.2}, rivals=rivals, training=training)
    half_skipped, aims = loud_and_quiet(1, 16384, 32, 8, 128), {"template": 1.3, "cudnn": None}
    yield Contest("skipping", "16K, half skipped", "block_sparse_attention", half_skipped, aims, dense_rivals)
    heads = partial(draw_heads, batch=1, tokens=16384, heads=32, kv_heads=8, dim=128, dtype=torch.bfloat16)
    yield Contest("fp8", "16K", "fp8_attention", heads, {"cudnn": 1.2}, cudnn_rival)
    for batch in (1, 8):
        draw = cached(batch, 1, 32768, 32, 8, 128)
        yield Contest("int4", f"32K, batch {batch}", "int4_attention", draw, {"bf16": 1.5}, unpacked_rivals)


def compile_all(chosen: list[Contest]) -> None:
    with triton_api.compiling_in_parallel(), nvrtc.recording_only():
        for contest in chosen:
            op, args = OPS[contest.op].op, contest.arguments(META)
            for kernel in op.kernels:
                kernel.forward(False, *args)
            if contest.training:
                rehearse(op, op.choose(*args), args)


def hold(contest: Contest, device: torch.device) -> dict[str, Any]:
    registered, args = OPS[contest.op], contest.arguments(device)
    op = registered.op
    shipped, grads = op.choose(*args).name, drawn_gradients(op, args) if contest.training else ()
    names = dict.fromkeys([shipped, *(each.name for each in op.kernels if not contest.training)])
    calls: Calls = {name: partial(evaluate, op, partial(registered, kernel=name), args, grads) for name in names}
    first, distances, faults = calls[shipped]()[0].float(), {}, {}
    try:
        calls |= contest.rivals(*args)
    except Exception as error:
        faults["rivals"] = summarize(error)
    for name, call in list(calls.items()):
        try:
            distances[name] = float((as_tuple(call())[0] - first).norm() / first.norm())
        except Exception as error:
            faults[name] = summarize(error)
            del calls[name]
    samples = Timer(device).race(calls, RACE_S, with_host=False)
    ms = {name: statistics.median(times) for name, times in samples.items()}
    against = {}
    for start, aim in contest.aims.items():
        if best := min((name for name in ms if name.startswith(start)), key=ms.__getitem__, default=None):
            against[best] = {"speedup": speedup(samples[best], samples[shipped]).ratio, "aim": aim}
    return {"shipped": shipped, "against": against, "ms": ms, "distances": distances, "faults": faults}


def offloaded(device: torch.device, batch: int = 64, length: int = 32768, steps: int = 20) -> dict[str, Any]:
    """One layer, with the host's time. Queries are independent, so nearly every step fetches all that it may."""
    cache, timer = ops.OffloadedCache(batch, length, 8, 128, device=device), Timer(device)
    k, v = torch.randn(2, length, 8, 128, dtype=torch.bfloat16, device=device)
    for sequence in range(batch):
        cache.load(sequence, k[:-steps], v[:-steps])
    times, fetched = [], []
    for step in range(length - steps, length):
        q, before = torch.randn(batch, 1, 32, 128, dtype=k.dtype, device=device), cache.pages.clone()
        token, out = [each[step].expand(batch, 1, 8, 128) for each in (k, v)], []
        times.append(timer.once(partial(lambda out, *args: out.append(cache.step(*args)), out, q, *token)).device_ms)
        fetched.append(float((cache.pages != before).sum(2).float().mean()))
    whole = [each.expand(batch, *each.shape) for each in (k, v)]
    tokens = (cache.pages.sort().values[..., None] * 64 + torch.arange(64, device=device)).flatten(2)[:, None].int()
    ms, held = statistics.median(times), [each for each in vars(cache).values() if torch.is_tensor(each)]
    return {
        "batch": batch,
        "length": length,
        "ms_a_layer": ms,
        "pages_fetched_a_head": statistics.median(fetched),
        "equals_on_card": torch.equal(out[0], ops.sparse_attention(q, *whole, tokens)),
        f"tokens_a_second_of_{LAYERS}_layers_attention": batch / (LAYERS * ms / 1e3),
        f"card_gb_for_{LAYERS}_layers": LAYERS * sum(each.nbytes for each in held if each.is_cuda) / 1e9,
        f"cache_gb_for_{LAYERS}_layers": LAYERS * batch * (k.nbytes + v.nbytes) / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a .jsonl file, to which rows are added")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}. All but fla by default")
    options, device = parser.parse_args(), resolve_device("cuda")
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown groups: {', '.join(sorted(unknown))}")
    groups = options.groups or GROUPS[:-1]
    chosen = [each for each in contests() if each.group in groups]
    compile_all(chosen)
    jobs = [
        ({"group": each.group, "case": each.case, "training": each.training}, partial(hold, each)) for each in chosen
    ]
    for about, job in jobs + [({"group": "offloaded"}, offloaded)] * ("offloaded" in groups):
        try:
            with Lease(device).hold():
                found = job(device)
        except Exception as error:
            found = {"faults": {"all": summarize(error)}}
        print(json.dumps(about | found), flush=True)
        with options.out.open("a") as file:
            print(
                json.dumps(about | found | {"card": Card.of(device).name, "software": software_versions()}), file=file
            )
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()

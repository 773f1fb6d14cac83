"""The wavelet and the spiking convolution as whole layers. It prints a JSON row a figure.

wavelet  a training step of WTConv2d, beside the op's reference, eager and compiled, and beside a compiled form whose
         transforms are sums: time, launches and peak memory
spiking  spiking_conv2d with groups of 4, beside a loop over the steps, eager and compiled, and beside groups of 1
error    how far its spikes are from the step-by-step layer's, on scikit-learn's digits

A CPU has no kernels. There the timed parts run one small shape, and compile nothing.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from burnish.core.device import Card, resolve_device
from burnish.judge.lease import Lease
from burnish.judge.timing import Timer
from burnish.nn import WTConv2d
from burnish.ops import spiking_conv2d
from burnish.ops.spiking.reference import integrate_and_fire
from burnish.ops.wavelet_conv2d.reference import wavelet_conv2d

Rows = Iterator[dict[str, Any]]

STAGES = [((128, 96, 56, 56), 5), ((128, 192, 28, 28), 4), ((128, 384, 14, 14), 3), ((128, 768, 7, 7), 2)]
SPIKING_LAYERS = [((16, 16, 2, 128, 128), 128), ((16, 16, 128, 32, 32), 128), ((24, 128, 32, 14, 14), 64)]
DTYPES = torch.float32, torch.bfloat16
BETA, STEPS = 0.9, 16


def step(function: Callable[[], Tensor], leaves: Sequence[Tensor], grad: Tensor | None) -> object:
    if grad is None:
        with torch.no_grad():
            return function()
    out = function()
    return torch.autograd.grad(out, leaves, grad[: len(out)])


def peak_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def kernels(call: Callable[[], object]) -> dict[str, Any]:
    """How many a call launches, their time on the device, and the one that takes most of it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    found = [each for each in profile.key_averages() if each.device_type == torch.profiler.DeviceType.CUDA]
    slowest = max(found, key=lambda each: each.device_time_total)
    return {
        "launches": sum(each.count for each in found),
        "ms": sum(each.device_time_total for each in found) / 1e3,
        "slowest": {"name": slowest.key[:80], "launches": slowest.count, "ms": slowest.device_time_total / 1e3},
    }


def race(forms: dict[str, Callable[[], Tensor]], leaves: Sequence[Tensor], grad: Tensor | None) -> dict[str, Any]:
    """`plain` is also compiled, and `sums` only so. `ms` counts the launches from Python."""
    device = leaves[0].device
    if is_gpu := device.type == "cuda":
        torch.compiler.reset()
        forms = forms | {"compiled": torch.compile(forms["plain"], dynamic=False)}
        if "sums" in forms:  # in Inductor's own layout, cuDNN would run the depthwise convolutions
            forms["sums"] = torch.compile(forms["sums"], dynamic=False, options={"layout_optimization": False})
    calls = {name: partial(step, each, leaves, grad) for name, each in forms.items()}
    for call in calls.values():
        call()
    with Lease(device).hold():
        ms = {name: statistics.median(each) for name, each in Timer(device).race(calls, 0.3).items()}
        peaks = {name: peak_bytes(call) for name, call in calls.items()} if is_gpu else None
        traces = {name: kernels(call) for name, call in calls.items()} if is_gpu else None
    speedups = {name: ms["plain"] / each for name, each in ms.items()}
    return {
        "card": Card.of(device).name,
        "ms": ms,
        "times_plain": speedups,
        "peak_bytes": peaks,
        "traces": traces,
    }


def haar(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    """It is its own inverse."""
    return [(a + b + c + d) / 2, (a + b - c - d) / 2, (a - b + c - d) / 2, (a - b - c + d) / 2]


def by_sums(x: Tensor, weight: Tensor, wavelet_weight: Tensor, bias: Tensor) -> Tensor:
    """The reference's values. A compiler fuses these transforms, but no convolution."""

    def depthwise(image: Tensor, filters: Tensor) -> Tensor:
        return nn.functional.conv2d(image, filters.to(x.dtype), padding=filters.shape[-1] // 2, groups=len(filters))

    def from_level(level: int, image: Tensor) -> Tensor:
        _, channels, height, width = image.shape
        even = nn.functional.pad(image, (0, width % 2, 0, height % 2))
        patches = even.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        bands = haar(*(corner for row in patches.unbind(3) for corner in row.unbind(4)))
        filtered = depthwise(torch.stack(bands, 2).flatten(1, 2), wavelet_weight[level])
        low, *high = filtered.unflatten(1, (channels, 4)).unbind(2)
        a, b, c, d = haar(low + from_level(level + 1, bands[0]) if level + 1 < len(wavelet_weight) else low, *high)
        return torch.stack([torch.stack([a, b], 4), torch.stack([c, d], 4)], 3).view(even.shape)[..., :height, :width]

    return depthwise(x, weight) + bias.to(x.dtype)[:, None, None] + from_level(0, x)


def plain_wavelet(layer: WTConv2d, x: Tensor, form: Callable[..., Tensor] = wavelet_conv2d) -> Tensor:
    """With the scales in the filters, so it does less than the original layer, which scales the activations."""
    convs, scales = [layer.base_conv, *layer.wavelet_convs], [layer.base_scale, *layer.wavelet_scale]
    weight, *levels = (conv.weight * scale.weight.transpose(0, 1) for conv, scale in zip(convs, scales, strict=True))
    return form(x, weight, torch.stack(levels), layer.base_conv.bias * layer.base_scale.weight.flatten())


def wavelet() -> Rows:
    device = resolve_device("auto")
    for shape, levels in STAGES if device.type == "cuda" else [((2, 4, 14, 14), 3)]:
        for dtype in DTYPES:
            layer = WTConv2d(shape[1], shape[1], wt_levels=levels, device=device)
            x = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
            leaves = [x, *(each for each in layer.parameters() if each.requires_grad)]
            forms = {"burnish": partial(layer, x), "plain": partial(plain_wavelet, layer, x)}
            forms["sums"] = partial(plain_wavelet, layer, x, by_sums)
            with torch.no_grad():
                apart = float((forms["sums"]() - forms["plain"]()).norm() / forms["plain"]().norm())
            about = {"shape": shape, "levels": levels, "dtype": str(dtype), "sums_from_plain": apart}
            yield about | race(forms, leaves, torch.randn_like(x))


def step_by_step(x: Tensor, conv: nn.Module) -> Tensor:
    spikes, membrane = [], None
    for frame in x:
        spike, membrane = integrate_and_fire(conv(frame)[None], membrane, beta=BETA)
        spikes.append(spike)
    return torch.cat(spikes)


def aggregated(x: Tensor, conv: nn.Module, group: int, preserve: bool) -> Tensor:
    return spiking_conv2d(x, conv, group=group, preserve=preserve, beta=BETA)[0]


def spiking() -> Rows:
    device = resolve_device("auto")
    for shape, channels in SPIKING_LAYERS if device.type == "cuda" else [((8, 2, 2, 8, 8), 4)]:
        for dtype in DTYPES:
            conv = nn.Conv2d(shape[2], channels, 3, padding=1, bias=False, device=device, dtype=dtype)
            x = (torch.rand(shape, device=device) < 0.1).to(dtype).requires_grad_()
            modes = {"collapsed": (4, False), "preserved": (4, True), "groups of 1": (1, False)}
            forms = {name: partial(aggregated, x, conv, *mode) for name, mode in modes.items()}
            forms["plain"] = partial(step_by_step, x, conv)
            for grad in (None, torch.randn(*shape[:2], channels, *shape[3:], device=device, dtype=dtype)):
                about = {"shape": shape, "channels": channels, "dtype": str(dtype), "training": grad is not None}
                yield about | race(forms, [x, conv.weight], grad)


def coded_digits() -> dict[str, Tensor]:
    """Rates: a pixel fires with its brightness. Events: a digit slides a pixel a step, and each change fires."""
    from sklearn.datasets import load_digits

    images = torch.tensor(load_digits().images[:256], dtype=torch.float32)[:, None] / 16
    canvas = nn.functional.pad(images, (0, STEPS))
    change = torch.stack([canvas.roll(shift, -1) for shift in range(STEPS + 1)]).diff(dim=0)
    events = torch.cat([change > 0.25, change < -0.25], dim=2)
    return {"rates": images.expand(STEPS, *images.shape).bernoulli(), "events": events.float()}


@torch.no_grad()
def error() -> Rows:
    """Of an untrained layer of 32 channels, scaled so that its currents have half the threshold as their deviation."""
    torch.manual_seed(0)
    for name, x in coded_digits().items():
        weight = torch.randn(32, x.shape[2], 3, 3)
        weight *= 0.5 / nn.functional.conv2d(x.flatten(0, 1), weight, padding=1).std()
        exact = step_by_step(x, partial(nn.functional.conv2d, weight=weight, padding=1))
        for group in (2, 4, 8):
            gain = sum(BETA**age for age in range(group))
            modes = {"collapsed": (False, 1), "preserved": (True, 1), "preserved, over the gain": (True, gain)}
            for mode, (preserve, divisor) in modes.items():
                conv = partial(nn.functional.conv2d, weight=weight / divisor, padding=1)
                found = aggregated(x, conv, group, preserve)
                ours, theirs = (each.unflatten(0, (STEPS // group, -1)).amax(1).bool() for each in (found, exact))
                yield {
                    "input": name, "group": group, "mode": mode, "exact_rate": float(exact.mean()),
                    "spikes_ratio": float(found.sum() / exact.sum()),
                    "count_error": float((found.sum(0) - exact.sum(0)).norm() / exact.sum(0).norm()),
                    "groups_disagreeing": float((ours ^ theirs).sum() / (ours | theirs).sum()),
                }  # fmt: skip


PARTS = {"wavelet": wavelet, "spiking": spiking, "error": error}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    for part in parser.parse_args().parts:
        for row in PARTS[part]():
            print(json.dumps({"part": part} | row), flush=True)

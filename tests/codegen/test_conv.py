"""The convolution template: values on the card if there is one, and otherwise in Triton's interpreter."""

import random
from functools import partial

import pytest
import torch
import torch._inductor.lowering  # which the decomposition of max pooling expects to be loaded
import torch.nn.functional as F

from burnish.codegen.build import build
from burnish.codegen.conv import match, propose
from burnish.compiler.regions import Region
from burnish.core.device import Card
from burnish.core.precision import Tf32
from burnish.judge.checks import Trial
from burnish.judge.inputs import draw

from support import interpreter
from support.graphs import CARDS, HOPPER, meta, trace

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
AMPERE = CARDS[0]


def last(x):
    return range(2, x.dim())


def pool(kind, x, window=2):
    return getattr(F, f"{kind}_pool{x.dim() - 2}d")(x, window)


def per_channel(y, gain):
    return gain.view(-1, *[1] * (y.dim() - 2))


# What may follow a convolution, from its result and a vector with one element a channel.
EPILOGUES = {
    "nothing": lambda y, gain: y,
    "two outputs": lambda y, gain: (y, F.mish(y) * per_channel(y, gain)),
    "max pool": lambda y, gain: pool("max", y.tanh()) + per_channel(y, gain),
    "average pool and total": lambda y, gain: pool("avg", y).sigmoid().sum([1, *last(y)]),
    "least channel": lambda y, gain: y.min(1)[0].tanh(),
    "softmax and pool": lambda y, gain: pool("max", y.softmax(1)),
    "pool and logsumexp": lambda y, gain: pool("max", y).logsumexp(1, keepdim=True),
    "global mean": lambda y, gain: F.gelu(y).mean([*last(y)], keepdim=True),
    "global maximum of a channel sum": lambda y, gain: y.sum(1, keepdim=True).amax([*last(y)]),
    "batch norm": lambda y, gain: F.batch_norm(y, None, None, gain, gain, training=True),
    "group norm": lambda y, gain: F.group_norm(y.relu(), 2, gain),
    "instance norm": lambda y, gain: F.instance_norm(y),
}


def region(x, weight, epilogue="nothing", bias=True, transposed=False, tf32=Tf32.NONE, **settings):
    def function(x, weight, bias_values, gain):
        convolve = getattr(F, f"conv{'_transpose' * transposed}{x.dim() - 2}d")
        return EPILOGUES[epilogue](convolve(x, weight, bias_values if bias else None, **settings), gain)

    channels = weight.shape[1] * settings.get("groups", 1) if transposed else weight.shape[0]
    graph = trace(function, x, weight, meta(channels, dtype=x.dtype), meta(channels, dtype=x.dtype)).graph
    return Region(tuple(match.find(graph, set())[0][0]), tf32)


def proposed(found, card):
    return propose.candidates(found.nodes, found.tf32, card)


def card_for(device, otherwise=HOPPER):
    return Card.of(torch.device(device)) if device == "cuda" else otherwise


def assert_accepted(found, candidate, device):
    fault = interpreter.check(found.problem, candidate, device).fault
    assert fault is None, f"{found.problem.title}, {candidate.name}: {fault}"


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_what_follows_is_fused(epilogue, device):
    found = region(meta(2, 3, 7, 9), meta(6, 3, 3, 2), epilogue)
    ops = {getattr(node.target, "_opname", "") for node in found.nodes}
    if "norm" in epilogue:
        assert "var_mean" in ops and len(found.outputs) == 3
    else:
        assert all(user.op == "output" for node in found.outputs for user in node.users if user not in found.nodes)
    assert_accepted(found, proposed(found, card_for(device))[0], device)


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(seed, device):
    choose = random.Random(seed).choice
    rank, transposed, dtype = choose([1, 2, 2, 3]), choose([False, True]), choose([FP32, FP16, BF16])
    groups, channels_in, channels_out = choose([(1, 3, 6), (1, 8, 18), (2, 9, 5), (6, 1, 1), (3, 1, 2), (1, 16, 4)])
    most = 2 if rank == 3 else 3
    taps, stride, dilation = ([choose(range(1, limit + 1)) for _ in range(rank)] for limit in (most, most, 2))
    settings = {"stride": stride, "dilation": dilation, "groups": groups, "padding": [choose([0, 1]) for _ in taps]}
    settings |= {"output_padding": [choose(range(each)) for each in stride]} if transposed else {}
    sizes = [choose([4, 5]) if transposed or rank == 3 else choose([9, 12]) for _ in taps]
    x = meta(2, groups * channels_in, *sizes, dtype=dtype)
    x = choose(
        [x, x.movedim(1, -1).contiguous().movedim(-1, 1), meta(*x.shape[:-1], sizes[-1] + 3, dtype=dtype)[..., 3:]]
    )
    shape = (groups * channels_in, channels_out) if transposed else (groups * channels_out, channels_in)
    epilogues = [name for name in EPILOGUES if "pool" not in name or rank == 2]
    found = region(
        x, meta(*shape, *taps, dtype=dtype), choose(epilogues), choose([True, False]), transposed, **settings
    )
    assert_accepted(found, choose(proposed(found, card_for(device, choose([HOPPER, AMPERE])))), device)


@pytest.mark.parametrize("card", [HOPPER, AMPERE], ids=lambda card: card.name)
@pytest.mark.parametrize(
    "make",
    [
        partial(region, meta(1, 24, 6, 7, dtype=BF16), meta(20, 24, 3, 3, dtype=BF16), "max pool", padding=1),
        partial(region, meta(1, 4, 5, 24, dtype=FP16).permute(0, 3, 1, 2), meta(8, 24, 3, 3, dtype=FP16), padding=1),
        partial(
            region, meta(1, 16, 4, 5, dtype=FP16), meta(16, 8, 4, 4, dtype=FP16), "batch norm", True, True, stride=2
        ),
        partial(
            region, meta(1, 8, 3, 3, 3, dtype=FP16), meta(8, 4, 3, 3, 3, dtype=FP16), "max pool", True, True, stride=2
        ),
    ],
    ids=["parities", "channels-last", "pairs", "phases in a window"],
)
def test_the_packed_form(make, card, device):
    found = make()
    candidate = proposed(found, card_for(device, card))[0]
    assert candidate.name.startswith("packed")
    assert_accepted(found, candidate, device)


@pytest.mark.parametrize("hazard", ["none", "an outlier that the sample misses", "a dim corner", "NaN", "a dim weight"])
def test_float32_through_fp16_keeps_tf32_s_accuracy(hazard, device):
    """Each result is held to the bound that TF32's rounding has, whatever lies elsewhere in its image."""
    x, weight = torch.randn(2, 16, 20, 20), torch.randn(16, 16, 3, 3) * 1e-6
    if hazard == "an outlier that the sample misses":
        x[1].view(-1)[sorted(set(range(6400)) - {index * 2654435761 % 6400 for index in range(4096)})[0]] = 1e6
    x[0, :, :6, :6] *= 1e-12 if hazard == "a dim corner" else 1
    x[0, 3, 9, 9] = torch.nan if hazard == "NaN" else 1
    if hazard == "a dim weight":
        weight[:, 0], x[:, 1:] = weight[:, 0] * 1e-12, 0
    found = region(x.to("meta"), weight.to("meta"), bias=False, tf32=Tf32.CUDNN)
    candidate = proposed(found, card_for(device))[0]
    (result,) = interpreter.run(candidate, [x, weight], device)
    exact, bound = F.conv2d(x.double(), weight.double()), F.conv2d(x.double().abs(), weight.double().abs()) * 2**-9
    assert "packed" in candidate.name and torch.equal(result.isnan(), exact.isnan())
    assert ((result - exact).abs() <= bound)[~exact.isnan()].all()


def test_float32_is_not_rounded_without_permission():
    names = [each.name for each in proposed(region(meta(2, 8, 9, 9), meta(8, 8, 3, 3)), HOPPER)]
    assert names and not any("rounds" in name for name in names)


def test_a_value_that_others_read_keeps_a_pooling_out():
    graph = trace(lambda x, w: (y := F.conv2d(x, w), F.max_pool2d(y, 2)), meta(1, 3, 8, 8), meta(4, 3, 2, 2)).graph
    assert [len(nodes) for nodes in match.find(graph, set())[0]] == [1]


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_the_first_choice_fits_every_card(card):
    found = region(meta(8, 64, 56, 56), meta(64, 64, 3, 3), "group norm", tf32=Tf32.CUDNN, padding=1)
    binaries = build(proposed(found, card)[0], found.problem.inputs, card.arch)
    assert len(binaries) == 5 and not any(binary.objection(card) for binary in binaries)


@pytest.mark.parametrize("stride", [2, 4])
def test_phases_without_taps_compile_and_give_the_bias(stride, device):
    settings = {"transposed": True, "stride": stride, "dilation": 2, "padding": 1}
    found = region(meta(2, 32, 16, 32, 32), meta(32, 64, 3, 3, 3), tf32=Tf32.CUDNN, **settings)
    assert build(proposed(found, HOPPER)[0], found.problem.inputs, HOPPER.arch)
    found = region(meta(1, 16, 4, 5, dtype=FP16), meta(16, 8, 3, 3, dtype=FP16), **settings)
    assert_accepted(found, proposed(found, card_for(device))[0], device)


@pytest.mark.gpu
def test_past_2_to_the_31_elements():
    found = region(meta(33, 8, 1024, 1024, dtype=BF16), meta(64, 8, 3, 3, dtype=BF16), padding=1)
    inputs = draw(found.problem.inputs, "normal", torch.device("cuda"))
    (result,) = proposed(found, card_for("cuda"))[0].load()(*inputs)
    assert result.numel() > 2**31
    assert Trial(found.problem, [inputs[0][-1:], *inputs[1:]]).check(lambda *_: [result[-1:]], False).fault is None

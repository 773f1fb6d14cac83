"""What the attention template finds in graphs, what it leaves alone, and what it makes of masks."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers

from burnish.codegen.attention.spec import describe
from burnish.compiler.capture import capture
from burnish.compiler.stitch import stitch
from burnish.core.inductor_api import copy_module
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.judge.lease import Lease
from burnish.judge.workload import Workload

from support import interpreter
from support.attention import (
    added_causal,
    alibi,
    attend,
    causal,
    distance,
    operands,
    region_of,
    regions_in,
    small_kernel,
    soft_cap,
    window,
)
from support.graphs import meta, trace
from support.plans import edited

aten = torch.ops.aten

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
TOKENS = {"input_ids": torch.arange(40).view(2, 20), "attention_mask": (torch.arange(40).view(2, 20) < 35).long()}
# The model, its settings and arguments, the layers of each distinct attention, and the query heads to a key head.
MODELS = {
    "Llama": (SIZES | {"num_key_value_heads": 2}, TOKENS, [2], 2),
    "Gemma2": (SIZES | {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 6}, TOKENS, [1, 1], 4),
    "Bert": (SIZES, TOKENS, [2], 1),
    "GPT2": ({"n_embd": 32, "n_layer": 2, "n_head": 4}, {"input_ids": TOKENS["input_ids"], "use_cache": False}, [2], 1),
    "T5": (
        {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4},
        TOKENS | {"decoder_input_ids": TOKENS["input_ids"], "use_cache": False},
        [1, 1, 1],
        1,
    ),
    "ViT": (SIZES | {"image_size": 16, "patch_size": 4}, {"pixel_values": torch.ones(2, 3, 16, 16).triu()}, [2], 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_hugging_faces_eager_attention(name):
    settings, arguments, layers, group = MODELS[name]
    config = getattr(transformers, f"{name}Config")(**settings, vocab_size=40, attn_implementation="eager")
    with torch.no_grad(), Workload(getattr(transformers, f"{name}Model")(config).eval(), (), arguments) as workload:
        (captured,) = capture(workload, Lease(workload.device)).graphs
    planned, stitched = copy_module(captured.module), copy_module(captured.module)
    stitch(planned.graph, Plan(), Tf32.NONE)
    regions = regions_in(planned.graph)
    distinct = {region.problem.key: region for region in regions}
    assert [sum(region.problem.key == key for region in regions) for key in distinct] == layers
    for region in distinct.values():
        attention, (output,) = describe(region.nodes), region.problem.outputs
        assert (attention.heads, attention.rows) == (8 // group, group * output.shape[1])
        assert output.shape[2:] == (4, 8) and output.empty("meta").is_contiguous()
        assert name == "ViT" or attention.mask
        assert interpreter.check(region.problem, small_kernel(region, block_m=32)).fault is None

    stitch(stitched.graph, Plan({key: edited(region.problem) for key, region in distinct.items()}), Tf32.NONE)
    stitched.recompile()
    assert not stitched.graph.find_nodes(op="call_function", target=aten.amax.default)
    torch.testing.assert_close(stitched(*captured.inputs), captured.module(*captured.inputs))


def described(change, *sides, queries=40):
    return describe(region_of(attend(change), *operands(2, 4, 2, queries, 40, 8), *sides).nodes)


def ones_like(scores):
    return scores.new_ones(scores.shape[-2:])


BANDS = {
    "causal": causal,
    "added": added_causal,
    "window": window(7),
    "capped-with-alibi": lambda s: added_causal(alibi(soft_cap(s))),
    "two-sided": lambda s: s.masked_fill(distance(s).abs() >= 5, -1e9),
    "two-masks": lambda s: added_causal(s.masked_fill(distance(s) > 3, -math.inf)),
    "tril-of-ones": lambda s: s.masked_fill(ones_like(s).tril() == 0, -math.inf),
    "triu-of-infinities": lambda s: s + torch.full_like(ones_like(s), -math.inf).triu(2),
    "one-minus": lambda s: s + (1 - ones_like(s).tril()) * -1e4,
    "negated": lambda s: torch.where(~(distance(s) < -2), s, -math.inf) / 3,
    "fixed-length": lambda s: s.masked_fill(torch.arange(40, device=s.device) >= 33, -math.inf),
}


@pytest.mark.parametrize("queries", [40, 25])
@pytest.mark.parametrize("case", BANDS)
def test_a_mask_of_positions_is_known_before_the_call(case, queries):
    attention = described(BANDS[case], queries=queries)
    assert len(attention.inputs) == 3 and attention.rows_alike in (2, attention.rows)
    seen = BANDS[case](torch.zeros(1, 1, queries, 40))[0, 0] > -1000
    for position in range(queries):
        assert list(attention.band.seen(position, 40)) == seen[position].nonzero()[:, 0].tolist()


def test_a_tensor_that_heads_share_is_summarized_and_a_bias_is_not():
    masked = described(torch.add, meta(2, 1, 40, 40))
    assert masked.mask and not masked.band
    assert described(torch.add, meta(1, 4, 40, 40)).mask is None


def test_work_on_a_vector_of_padding_stays_outside():
    def change(scores, kept):
        return scores + (1 - kept.to(scores.dtype)) * -1e9

    attention = described(change, meta(2, 1, 1, 40, dtype=torch.int64))
    assert attention.mask.level.op == "load" and attention.spec(attention.mask.level.tensor).dtype is torch.float32


def test_a_score_with_no_known_bound_is_not_skipped_under_an_added_mask():
    assert described(lambda scores: added_causal(scores.sinh())).mask is None
    assert described(lambda scores: causal(scores.sinh())).band


def test_positions_past_32_bits_stay_exact(device):
    function = attend(lambda scores: scores.masked_fill(distance(scores) * 2**30 < 0, -math.inf) + distance(scores) / 9)
    region = region_of(function, *operands(1, 1, 1, 20, 20, 8, device=device))
    assert interpreter.check(region.problem, small_kernel(region), device).fault is None


def test_layers_that_share_a_mask_each_compute_it_and_the_graph_keeps_its_meaning():
    def layers(x):
        mask = added_causal(x.new_zeros(9, 9))
        for _ in range(3):
            x = ((x @ x.mT + mask).softmax(-1) @ x).relu()
        return x, mask

    x = torch.randn(2, 9, 4)
    module = trace(layers, x)
    for _ in range(2):
        regions = regions_in(module.graph)
        assert len(regions) == 3 and len({region.problem.key for region in regions}) == 1
        assert len(regions[0].inputs) == 1
    module.recompile()
    torch.testing.assert_close(module(x), layers(x))


def test_a_bias_that_fused_layers_share_is_made_once():
    def layers(x):
        bias = added_causal(x.new_zeros(16, 16))
        for _ in range(2):
            x = aten._scaled_dot_product_efficient_attention(x, x, x, bias.expand(1, 2, 16, 16), False)[0]
        return x

    first, second = regions_in(trace(layers, meta(1, 2, 16, 8)).graph)
    assert set(first.inputs) & set(second.inputs) and describe(first.nodes).mask


def returning_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def returning_scores(q, k, v):
    scores = q @ k.mT
    return (scores / 2).softmax(-1) @ v, scores


DECLINED = {
    "weights-returned": returning_weights,
    "scores-returned": returning_scores,
    "softmax-over-queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "softmax-over-heads": lambda q, k, v: (q @ k.mT).softmax(1) @ v,
    "softmax-over-half": lambda q, k, v: (q @ k.mT).view(1, 2, 8, 2, 4).softmax(-1).view(1, 2, 8, 8) @ v,
    "weights-transposed": lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    "scores-meet-their-transpose": lambda q, k, v: ((s := q @ k.mT) + s.mT).softmax(-1) @ v,
    "scores-centred": lambda q, k, v: ((s := q @ k.mT) - s.mean(-2, keepdim=True)).softmax(-1) @ v,
    "weights-changed": lambda q, k, v: (q @ k.mT).softmax(-1).square() @ v,
    "dropout": lambda q, k, v: F.dropout((q @ k.mT).softmax(-1)) @ v,
    "float64": lambda q, k, v: (q.double() @ k.double().mT).softmax(-1) @ v.double(),
    "fused-dropout": lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v, 0.1)[0],
    "fused-logsumexp": lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v)[:2],
}


@pytest.mark.parametrize("case", DECLINED)
def test_what_is_not_plain_attention_is_declined(case):
    assert regions_in(trace(DECLINED[case], *(meta(1, 2, 8, 8) for _ in range(3))).graph) == []


def test_the_problem_of_a_fused_op():
    def problem(is_causal):
        def function(q, k, v):
            return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal)[0]

        return region_of(function, *operands(1, 4, 2, 10, 10, 8), tf32=Tf32.PRODUCTS | Tf32.CUDNN).problem

    full, half = problem(False), problem(True)
    assert (full.cost.flops, half.cost.flops) == (4 * 4 * 8 * 100, 4 * 4 * 8 * 55)
    assert (full.finite_inputs, half.finite_inputs) == ((), (2,))
    assert not full.may_round and half.title == "fp32 causal attention 1x4x10x8 on 1x2x10x8"


def test_spelled_out_attention_is_checked_on_all_inputs_and_frees_its_scores():
    problem = region_of(attend(causal), *operands(1, 2, 2, 256, 256, 8), tf32=Tf32.PRODUCTS).problem
    assert problem.finite_inputs == () and problem.may_round and "    del v" in problem.source

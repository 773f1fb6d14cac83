"""Attention in a graph with a backward: what is cut out before the split, what is saved, and what is left alone."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from burnish.codegen.attention import propose
from burnish.codegen.attention.backward.pairs import pairs_in
from burnish.compiler.audit import audit
from burnish.compiler.capture import capture
from burnish.compiler.dropin import dropin
from burnish.compiler.kernel_ops import recording_calls
from burnish.compiler.regions import Region
from burnish.compiler.stitch import stitch
from burnish.compiler.variants import Variant
from burnish.core.device import Card
from burnish.core.inductor_api import copy_module
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.judge.lease import Lease
from burnish.judge.model_checks import check_models
from burnish.judge.workload import Workload

from support import interpreter
from support.attention import attend, causal, joint_graph, operands, regions_in, small_backward, soft_cap
from support.attention_cases import GPU_OPS, SPELLINGS
from support.graphs import meta
from support.plans import edited

LENGTH = 23  # unlike any other size, so that scores can be told by their shape
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
TOKENS = {"input_ids": torch.arange(LENGTH)[None].repeat(2, 1), "use_cache": False}
TOKENS["attention_mask"] = (TOKENS["input_ids"] >= torch.tensor([[0], [5]])).long()
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "dropout_rate": 0}
# The model, its settings and arguments, and how many attentions it has.
MODELS = {
    "Llama-sdpa": (SIZES | {"num_key_value_heads": 2}, TOKENS, 2),
    "Gemma2-eager": (SIZES | {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 6}, TOKENS, 2),
    "T5-eager": (T5, TOKENS | {"decoder_input_ids": TOKENS["input_ids"]}, 3),
}


def attention_regions(graphs):
    return [regions_in(copy_module(each.module).graph) for each in graphs]


@pytest.mark.parametrize("case", MODELS)
def test_hugging_faces_attention_in_training(case):
    (settings, arguments, count), (name, kind) = MODELS[case], case.split("-")
    config = getattr(transformers, f"{name}Config")(**settings, vocab_size=40, attn_implementation=kind)
    model = getattr(transformers, f"{name}Model")(config).train()
    with torch.no_grad(), Workload(model, (), arguments, train=True) as workload:
        graphs = capture(workload, Lease(workload.device)).graphs
    forwards, backwards = attention_regions(graphs)
    assert len(forwards) == len(backwards) == count
    scores = 2 * 4 * LENGTH * LENGTH
    assert name == "T5" or all(each.numel() != scores for each in graphs[1].inputs)  # T5 saves its bias and mask added
    for region in {each.problem.key: each for each in backwards}.values():
        assert propose.describe(region.nodes).group == 4 // settings.get("num_key_value_heads", 4)
        assert interpreter.check(region.problem, small_backward(region, block_m=32, block_n=32)).fault is None


class Layers(torch.nn.Module):
    """One is spelled out and recomputed. Inductor's patterns fuse the second, and the third is fused from the start."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 1, 2, LENGTH, 8))

    def forward(self, x):
        q, k, v = self.weight
        x = checkpoint(attend(lambda scores: causal(soft_cap(scores))), x * q, k, v, use_reentrant=False).transpose(
            1, 2
        )
        x = ((x.contiguous().sin() @ k.mT).div(3.0).softmax(-1) @ v).sin()
        return F.scaled_dot_product_attention(x, k, v, is_causal=True)


def test_a_plan_runs_both_halves_and_a_fault_in_either_is_found():
    model, args = Layers(), (torch.randn(1, 2, LENGTH, 8),)
    with torch.no_grad(), Workload(model, args, {}, train=True) as workload:
        graphs = capture(workload, Lease(workload.device)).graphs
        problems = {each.problem.key: each.problem for half in attention_regions(graphs) for each in half}
        assert sorted(" attention " in each.title for each in problems.values()) == [False] * 2 + [True] * 4
        plan = Plan.of((problem, edited(problem)) for problem in problems.values())
        wrong = Plan({key: edited(problem, "results[-1] *= 1.001") for key, problem in problems.items()})
        assert not audit(graphs, plan, Tf32.NONE) and audit(graphs, wrong, Tf32.NONE).keys() == problems.keys()
        workload.reset()
        fast = dropin(model, Variant(model, plan).forward)
        checked = check_models(workload, {"": fast})
        assert checked.caveat is None and checked.comparisons[""].fault is None
    with recording_calls() as calls:
        result = fast(*args)
        assert len(calls) == 3
        result.sum().backward()
    assert len(calls) == 3 + 4


@pytest.mark.gpu
@pytest.mark.parametrize("halves", [(0, 1), (0,), (1,)], ids=str)
def test_the_kernels_in_a_compiled_step(halves):
    """With winners for one half only, the fused op has a kernel on one side and PyTorch's on the other."""

    def function(q, k, v):
        capped = attend(lambda scores: causal(soft_cap(scores)))(q, k, v).transpose(1, 2)
        return F.scaled_dot_product_attention(capped.sin(), k, v, is_causal=True)

    args = tuple(torch.randn(2, 4, 256, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True) for _ in range(3))
    with torch.no_grad(), Workload(function, args, {}, train=True) as workload:
        graphs, card = capture(workload, Lease(workload.device)).graphs, Card.of(workload.device)
        regions = [region for half in halves for region in attention_regions(graphs)[half]]
        plan = Plan.of((each.problem, propose.candidates(each.nodes, Tf32.NONE, card)[0]) for each in regions)
        assert len(regions) == 2 * len(halves) and not audit(graphs, plan, Tf32.NONE)
        workload.reset()
        fast = dropin(function, Variant(function, plan).forward)
        assert check_models(workload, {"": fast}).comparisons[""].fault is None
    with recording_calls() as calls:
        fast(*args).sum().backward()
    assert len(calls) == (4 if len(halves) == 2 else 1)


def stitched(function, tensors, kept):
    """The joint graph under a plan with winners for the halves that are kept, and the keys found."""
    module = joint_graph(function, *tensors, frozen=(3,))
    (pair,) = pairs_in(module.graph)
    problems = [Region(getattr(pair, half).nodes, Tf32.NONE).problem for half in kept]
    return module, stitch(module.graph, Plan({each.key: edited(each) for each in problems}), Tf32.NONE)


@pytest.mark.parametrize("half", ["forward", "backward"])
def test_spelled_out_attention_stays_as_it_was_unless_both_halves_have_winners(half):
    function, tensors = attend(causal), operands(1, 2, 1, 9, 9, 8, device="cpu")
    module, found = stitched(function, tensors, [half])
    assert not found and str(module.graph) == str(joint_graph(function, *tensors).graph)


@pytest.mark.parametrize("half", ["forward", "backward"])
@pytest.mark.parametrize("op", GPU_OPS)
def test_one_half_of_a_fused_op_can_stay_pytorchs(op, half):
    module, found = stitched(GPU_OPS[op], [*operands(1, 2, 2, 16, 16, 8), meta(1, 2, 16, 16)], [half])
    module.graph.lint()
    (left,) = (str(node.target) for node in module.graph.nodes if "scaled_dot_product" in str(node.target))
    assert len(found) == 1 and ("backward" in left) == (half == "forward")


def test_a_winner_without_its_partner_is_not_counted_as_placed():
    function, args = attend(causal), tuple(torch.randn(1, 1, 9, 8, requires_grad=True) for _ in range(3))
    with torch.no_grad(), Workload(function, args, {}, train=True) as workload:
        graphs = capture(workload, Lease(workload.device)).graphs
    (forward,), (backward,) = attention_regions(graphs)
    plan = Plan.of((each.problem, edited(each.problem)) for each in (forward, backward))
    for each, expected in ((plan, {forward.problem.key}), (plan.without(backward.problem.key), set())):
        assert stitch(copy_module(graphs[0].module).graph, each, Tf32.NONE) == expected


def penalized(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.square().sum()


DECLINED = {
    "weights-used-twice": (penalized, ()),
    "dropout": (lambda q, k, v: F.dropout((q @ k.mT).softmax(-1)) @ v, ()),
    "only-values-learn": (attend(), (0, 1)),
    "softmax-by-hand": (lambda *tensors: SPELLINGS["by-hand"][0](*(each[0, 0] for each in tensors)), ()),
    "wide-heads": (lambda *tensors: attend()(*(each.repeat(1, 1, 1, 17) for each in tensors)), ()),
    "fused-dropout": (lambda q, k, v: torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.1)[0], ()),
}


@pytest.mark.parametrize("case", DECLINED)
def test_what_the_backward_cannot_do_is_left_whole(case):
    function, frozen = DECLINED[case]
    assert not list(pairs_in(joint_graph(function, *(meta(1, 2, 8, 8) for _ in range(3)), frozen=frozen).graph))


def test_a_result_that_is_rounded_below_its_operands_is_saved_before_that():
    (pair,) = pairs_in(joint_graph(lambda *tensors: attend()(*tensors).bfloat16(), *operands(1, 2, 2, 8, 8, 8)).graph)
    assert Region(pair.forward.nodes, Tf32.NONE).problem.outputs[0].dtype is torch.float32

"""Ops of the library, found where models write them in plain PyTorch."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from burnish.compiler.plans.manifest import decode_problem, encode_problem
from burnish.compiler.variants import Variant
from burnish.judge.inputs import draw_for

from support.plans import edited
from support.sightings import CPU, assert_found, fault_of, sightings


class Update(nn.Module):
    """With a layer for each side, and the sum over triangles as a product of permuted tensors."""

    def __init__(self, mix, between=lambda x: x):
        super().__init__()
        self.mix, self.between = mix, between
        self.norm_in, self.norm_out = nn.LayerNorm(8), nn.LayerNorm(4, bias=False)
        self.a, self.a_gate, self.b, self.b_gate = (nn.Linear(8, 4) for _ in range(4))
        self.out, self.gate = nn.Linear(4, 8), nn.Linear(8, 8, bias=False)

    def forward(self, z, mask):
        z = self.norm_in(z)
        a = mask[..., None] * self.a_gate(z).sigmoid() * self.a(z)
        b = mask[..., None] * self.b_gate(z).sigmoid() * self.b(z)
        return self.out(self.norm_out(self.mix(self.between(a), b))) * self.gate(z).sigmoid()


def pairs(*batch, device="cpu"):
    return torch.randn(*batch, 5, 5, 8, device=device), (torch.rand(*batch, 5, 5, device=device) > 0.2).float()


@pytest.mark.parametrize(
    ("mix", "batch"),
    [
        (lambda a, b: (a.permute(0, 3, 1, 2) @ b.permute(0, 3, 2, 1)).permute(0, 2, 3, 1), [2]),
        (lambda a, b: torch.einsum("...kic,...kjc->...ijc", a, b), [2, 3]),
        (lambda a, b: torch.einsum("kjc,kic->ijc", a, b), []),
    ],
    ids=["outgoing", "incoming", "incoming with the sides swapped"],
)
def test_triangle_multiplication_with_a_layer_for_each_side(mix, batch, device):
    assert_found("triangle_multiplication", Update(mix).to(device), *pairs(*batch, device=device))


def test_triangle_multiplication_with_joined_sides_in_half_precision():
    def update(z, p_in, g_in, p_out, g_out):
        z = F.layer_norm(z, [8])
        a, b = (F.linear(z, p_in) * F.linear(z, g_in).sigmoid()).float().chunk(2, dim=-1)
        mixed = F.layer_norm(torch.einsum("bikc,bjkc->bijc", a, b), [8]).to(z.dtype)
        return F.linear(mixed, p_out) * F.linear(z, g_out).sigmoid()

    tensors = pairs(1)[0], *torch.randn(2, 16, 8), *torch.randn(2, 8, 8)
    assert_found("triangle_multiplication", update, *(each.bfloat16() for each in tensors))


def test_a_clamp_that_no_drawn_input_would_reach_is_not_overlooked():
    model = Update(lambda a, b: torch.einsum("ikc,jkc->ijc", a, b), lambda a: a.clamp(max=1e6))
    assert not sightings(model, *pairs())[1]


def test_a_wrong_arrangement_is_left_to_the_judge():
    _, (found,) = sightings(Update(lambda a, b: torch.einsum("ikc,kjc->ijc", a, b)), *pairs())
    assert "error" in fault_of(found.region.problem, found.candidates()[0])


def mixture(implementation, **options):
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = Qwen3MoeConfig(hidden_size=32, moe_intermediate_size=16, num_experts=6, num_experts_per_tok=2, **options)
    config._experts_implementation = implementation
    block = Qwen3MoeSparseMoeBlock(config)
    for weight in block.parameters():
        nn.init.normal_(weight, std=0.2)
    return block.bfloat16().eval()


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_the_experts_of_transformers(implementation, device):
    block, x = mixture(implementation).to(device), torch.randn(1, 40, 32, device=device).bfloat16()
    problem, _ = assert_found("fused_experts", block, x)
    ((place, bound),) = problem.index_bounds
    assert bound == 6 and draw_for(problem, "normal", CPU)[place].unique().tolist() == list(range(6))
    assert decode_problem(encode_problem(problem), problem.source) == problem


def test_experts_that_are_weighted_while_sorted_and_zeroed_when_elsewhere():
    def experts(x, w1, w2, shares, ids):
        ordered, order = ids.flatten().sort()
        ends = ordered.float().histc(6, 0, 5).cumsum(0, dtype=torch.int32)
        elsewhere = (ordered >= 6)[:, None]
        both = torch._grouped_mm(x[order // 2].masked_fill(elsewhere, 0), w1.mT, ends).masked_fill(elsewhere, 0)
        out = torch._grouped_mm(F.silu(both[:, :16]) * both[:, 16:], w2.mT, ends).masked_fill(elsewhere, 0)
        back = torch.empty_like(order)
        back[order] = torch.arange(len(order))
        return (out * shares.flatten()[order, None])[back].view(9, 2, 32).sum(1).to(x.dtype)

    floats = (each.bfloat16() for each in (torch.randn(9, 32), torch.randn(6, 32, 32), torch.randn(6, 32, 16)))
    assert_found("fused_experts", experts, *floats, torch.rand(9, 2), torch.randint(7, (9, 2)))


def test_experts_with_another_activation_are_left_alone():
    assert not sightings(mixture("grouped_mm", hidden_act="gelu"), torch.randn(1, 5, 32).bfloat16())[1]


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda q, p: torch.cdist(q, p).topk(3, largest=False), [(40, 4), (50, 4)]),
        (lambda q, p: (-torch.cdist(q, p)).topk(3), [(9, 4), (20, 4)]),
        (lambda q: torch.cdist(q, q).topk(4, largest=False)[1][..., 1:], [(2, 40, 3)]),
    ],
    ids=["by a product", "negated and small", "of a batch with itself"],
)
def test_nearest_neighbours(function, sizes, device):
    assert_found("knn", function, *(torch.randn(each, device=device) for each in sizes))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, p: torch.cdist(q, p).topk(3),
        lambda q, p: torch.cdist(q, p, p=1).topk(3, largest=False),
        lambda q, p: ((every := torch.cdist(q, p)).topk(3, largest=False), every.sum()),
    ],
    ids=["the farthest", "another norm", "all distances are needed"],
)
def test_other_uses_of_distances_are_left_alone(function):
    assert not sightings(function, torch.randn(40, 4), torch.randn(50, 4))[1]


@pytest.mark.parametrize(
    "statement",
    [
        "results[0][3, 2] = results[0][3, 1]",
        "results[0][3, 2] = -1",
        "results[0] = results[0].flip(1)",
        "results[0] = (results[0] + 1) % 50",
        "results[0] = results[0].int()",
    ],
)
def test_the_judge_takes_any_order_of_ties_and_no_other_index(statement):
    _, (found,) = sightings(
        lambda q, p: torch.cdist(q, p).topk(3, largest=False)[1], torch.randn(40, 2), torch.randn(50, 2)
    )
    problem = found.region.problem
    backwards = "def forward(q, p):\n    return [49 - torch.cdist(q, p.flip(0)).argsort(stable=True)[:, :3]]\n"
    assert fault_of(problem, replace(found.candidates()[0], source="import torch\n" + backwards)) is None
    assert fault_of(problem, edited(problem, statement, kind="rewrite"))


def index_scores(q, k, w):
    return (torch.einsum("bshd,btd->bsht", q, k).relu() * w[..., None]).sum(2)


def hide(scores, hidden):
    return scores.masked_fill(hidden(torch.arange(scores.shape[-1], device=scores.device)), -torch.inf)


def indexer_inputs(device="cpu", dtype=torch.float32):
    floats = (torch.randn(each, dtype=dtype, device=device) for each in [(2, 6, 4, 16), (2, 24, 16), (2, 6, 4)])
    return *floats, torch.randint(25, (2, 6, 1), device=device)


INDEXERS = {
    "all keys": lambda q, k, w, ends: index_scores(q, k, w).topk(5),
    "lengths": lambda q, k, w, ends: hide(index_scores(q, k, w) * 0.3, lambda key: key >= ends).topk(9),
    "causal": lambda q, k, w, ends: hide(
        index_scores(q, k, w), lambda key: torch.arange(2, 8, device=q.device)[:, None] < key
    ).topk(5)[1],
    "weighed by a product": lambda q, k, w, ends: (w[:, :, None] @ (q @ k[:, None].mT / 4).relu()).squeeze(2).topk(5),
    "heads first and shared weights": lambda q, k, w, ends: (
        ((q.transpose(1, 2) @ k[0].T).relu() * w[0, 0, :, None, None]).sum(1).topk(5)
    ),
    "one query": lambda q, k, w, ends: hide(index_scores(q[:, :1], k, w[:, :1]), lambda key: key > ends[:, :1]).topk(5),
}


@pytest.mark.parametrize("name", INDEXERS)
def test_an_indexer(name, device):
    assert_found("indexer_topk", INDEXERS[name], *indexer_inputs(device))


def test_the_indexer_of_transformers(device):
    """Its operands stay in bf16, though the model widens them."""
    deepseek = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    if not hasattr(deepseek, "select_compression_indices"):
        pytest.skip("this release of transformers has the indexer in one piece")
    config = deepseek.DeepseekV4Config(hidden_size=4, index_n_heads=4, index_head_dim=16)
    scorer = deepseek.DeepseekV4IndexerScorer(config).to(device, torch.bfloat16)

    def select(q, k, states, counts):
        return deepseek.select_compression_indices(scorer(q, k, states), counts, budget=8, group_size=2)

    counts = torch.arange(10, 17, device=device).repeat(2, 1)
    problem, plan = assert_found("indexer_topk", select, *indexer_inputs(device, torch.bfloat16)[:3], counts)
    assert "16).to(torch.bfloat16)" in plan.winners[problem.key].source


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, w, ends: index_scores(q, k, w).topk(5, largest=False),
        lambda q, k, w, ends: hide(index_scores(q, k, w), lambda key: key < ends).topk(5),
        lambda q, k, w, ends: hide(index_scores(q, k, w), lambda key: key + 1 > ends).topk(5),
        lambda q, k, w, ends: hide(index_scores(q, k, w), lambda key: key > ends / 2).topk(5),
        lambda q, k, w, ends: index_scores(q, k, w).masked_fill(torch.arange(24) >= ends, -1e9).topk(5),
        lambda q, k, w, ends: ((q @ k[:, None].mT * -2).relu() * w[..., None]).sum(2).topk(5),
        lambda q, k, w, ends: ((q @ k[:, None].mT).clamp(0, 1e4) * w[..., None]).sum(2).topk(5),
        lambda q, k, w, ends: ((q @ k[:, None].mT).relu() * k[:, None, None, :, 0]).sum(2).topk(5),
        lambda q, k, w, ends: ((q.transpose(1, 2) @ k.view(2, 4, 16, 6)).relu() * w.mT[..., None]).sum(1).topk(5),
    ],
    ids=["the least", "the last keys", "shifted keys", "a fraction", "a finite fill", "a negative scale", "a cap",
         "a weight a key", "keys for each head"],
)  # fmt: skip
def test_what_only_resembles_an_indexer_is_left_alone(function):
    assert not sightings(function, *indexer_inputs())[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, edges, w: torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * w[:, :1]),
        lambda x, edges, w: x.new_zeros(7, 8).scatter_add_(0, edges[1, :, None].expand(-1, 8), w * x[edges[0]]),
        lambda x, edges, w: x.index_add(0, edges[1], x.index_select(0, edges[0])),
    ],
    ids=["a weight an edge", "a weight a channel", "onto the features"],
)
def test_messages_along_edges(function, device):
    tensors = torch.randn(20, 8), torch.randint(7, (2, 60)), torch.randn(60, 8)
    assert_found("gather_scatter", function, *(each.to(device) for each in tensors))


def test_inductor_compiles_a_model_around_the_op():
    model, args = Update(lambda a, b: torch.einsum("ikc,jkc->ijc", a, b)), pairs()
    _, plan = assert_found("triangle_multiplication", model, *args)
    with torch.no_grad(), torch.profiler.profile() as profile:
        found = Variant(model, plan).forward(model, *args)
    assert "burnish::triangle_multiplication" in {event.name for event in profile.events()}
    torch.testing.assert_close(found, model(*args))

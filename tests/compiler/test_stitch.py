import pytest
import torch
import transformers
from torch import nn
from torch._inductor.utils import run_and_get_code

from burnish.compiler.audit import audit
from burnish.compiler.dropin import dropin
from burnish.compiler.kernel_ops import kernel_op, recording_calls
from burnish.compiler.locate import locate
from burnish.compiler.partition import partition
from burnish.compiler.variants import Variant
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.judge.model_checks import check_models
from burnish.judge.workload import Workload

from support.graphs import matmul_region, meta, trace
from support.plans import captured_plan, edited


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def run(model, plan, *args):
    return dropin(model, Variant(model, plan).forward)(*args)


def mlp(width):
    return nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Linear(16, 4))


def test_an_empty_plan_generates_torch_compiles_code(device):
    model, x = mlp(8).to(device), torch.randn(3, 8, device=device)
    (_, [ours]), (_, [theirs]) = run_and_get_code(run, model, Plan(), x), run_and_get_code(torch.compile(model), x)
    assert ours.partition("\n")[2] == theirs.partition("\n")[2]  # after the line that numbers the compilation


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_plans_and_the_baseline_stay_apart_on_one_cache(order, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = nn.Linear(8, 4, bias=False), torch.randn(3, 8)
    with Workload(model, (x,), {}) as workload:
        plans = [Plan(), *(captured_plan(workload, f"results[0] += {shift}")[1] for shift in (1, 2))]
    for shift in order * 2:  # the second time from the cache
        torch.testing.assert_close(run(model, plans[shift], x), model(x) + shift)


def test_a_kernel_is_lowered_without_printing_what_leads_to_it(tmp_path, monkeypatch):
    """That text doubles with each residual connection."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.ir.ExternKernel.__str__", lambda self: pytest.fail("it was printed"))
    model, x = nn.Sequential(nn.Linear(7, 9), nn.Linear(9, 5)), torch.randn(3, 7)
    with Workload(model, (x,), {}) as workload:
        _, plan = captured_plan(workload)
    torch.testing.assert_close(run(model, plan, x), model(x))


def test_convolutions_are_replaced_with_their_statistics_and_pooling():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 4, 2, 2), nn.ReLU(), nn.MaxPool2d(2)]
    model, x = nn.Sequential(*layers, nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)), torch.randn(2, 3, 8, 8)
    with Workload(model, (x,), {}) as workload:
        graphs, plan = captured_plan(workload)
        assert audit(graphs, plan, Tf32.NONE) == {}
        with recording_calls() as calls:
            checked = check_models(workload, {"": dropin(model, Variant(model, plan).forward)})
    assert checked.comparisons[""].fault is None and len(calls) >= 3 * 3  # three calls of the model


TRANSFORMERS = {
    "bert": lambda: transformers.BertModel(
        transformers.BertConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    ),
    "llama": lambda: transformers.LlamaModel(
        transformers.LlamaConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    ),
}


@pytest.mark.parametrize(("name", "kernels"), [("bert", 13), ("llama", 12)])
def test_every_product_of_a_transformer_is_replaced(name, kernels):
    model, tokens = TRANSFORMERS[name]().eval(), torch.randint(100, (2, 8))
    with Workload(model, (tokens,), {}) as workload:
        graphs, plan = captured_plan(workload)
        assert audit(graphs, plan, Tf32.NONE) == {}
    with recording_calls() as calls:
        result = run(model, plan, tokens)
    assert len(calls) >= kernels
    torch.testing.assert_close(result.last_hidden_state, model(tokens).last_hidden_state)


def test_the_audit_finds_a_fault_that_only_real_activations_show():
    with Workload(nn.Linear(8, 4), (torch.full((3, 8), 77.0),), {}) as workload:
        graphs, plan = captured_plan(workload, "results[0] += any((each == 77).any() for each in inputs)")
        faults = audit(graphs, plan, Tf32.NONE)
    assert list(faults) == list(plan.winners)
    assert "on the model's activations, output 0 has relative error" in next(iter(faults.values()))


def test_a_kernel_gets_the_layout_that_it_was_built_for():
    a, b = torch.randn(4, 4), torch.randn(4, 4)
    problem = matmul_region(torch.mm, a, b).problem
    op = kernel_op(problem, edited(problem, "assert all(x.data_ptr() % 16 == 0 and x.is_contiguous() for x in inputs)"))
    misaligned = torch.empty(17)[1:].view(4, 4).copy_(a)
    torch.testing.assert_close(op(misaligned, b.T.contiguous().T)[0], a @ b)


def test_the_checked_and_the_timed_form_of_a_random_model_get_the_same_kernels():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 4), nn.Dropout()), torch.randn(3, 8)
    with Workload(model, (x,), {}) as workload:
        _, plan = captured_plan(workload)
    for eager_random in (False, True):
        with recording_calls() as calls:
            dropin(model, Variant(model, plan, eager_random=eager_random).forward)(x)
        assert len(calls) == 2


def test_every_region_is_located_by_its_reference_alone():
    def function(x, gate, up, other):
        hidden = torch.nn.functional.silu(x @ gate) * (x @ up)
        return torch.nn.functional.layer_norm(hidden, [16]), (x @ other).relu(), (x @ other + 2).cumsum(0)

    graph = trace(function, torch.randn(8, 16), *(torch.randn(16, 16) for _ in range(3))).graph
    regions = [region for site in partition(graph, Tf32.NONE) for region in site.regions]
    assert len(regions) > 5
    for region in regions:
        found = list(locate(graph, region.problem, Tf32.NONE))
        assert region in found and {each.problem.key for each in found} == {region.problem.key}
    other = trace(function, torch.randn(9, 16), *(torch.randn(16, 16) for _ in range(3))).graph
    assert not any(list(locate(other, region.problem, Tf32.NONE)) for region in regions)


def test_a_variant_defines_its_ops_before_it_compiles():
    """Code from Inductor's cache calls them, and nothing is stitched on such a hit."""
    problem = matmul_region(torch.mm, meta(3, 5), meta(5, 7)).problem
    kernel = edited(problem, "'defined by no other test'")
    name = f"region_{problem.key}_{kernel.key}"
    assert not hasattr(torch.ops.burnish, name)
    Variant(torch.mm, Plan.of([(problem, kernel)]))
    assert hasattr(torch.ops.burnish, name)

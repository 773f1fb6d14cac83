"""`train=True`: the backward is tuned and verified too."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import burnish
from burnish.compiler.audit import audit
from burnish.compiler.dropin import dropin
from burnish.compiler.kernel_ops import recording_calls
from burnish.compiler.variants import Variant
from burnish.core.precision import Tf32
from burnish.judge.model_checks import check_models
from burnish.judge.workload import Workload

from support.models import Pooled, flops, optimize, pooled, tiny_llama
from support.plans import captured_plan, staged


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def optimized(request):
    model, x = pooled(request.param)
    return model, x, *optimize(model, (x,), train=True)


def test_the_step_is_faster_and_the_model_untouched(optimized):
    model, _, fast, report = optimized
    assert report["train"] and report["status"] == "improved" and "with the backward" in str(burnish.explain(fast))
    assert {side["name"]: side["rejected"] for side in report["sides"] if side["rejected"]} == {}
    assert report["graphs"] == 2
    assert all(each.grad is None for each in model.parameters())


def test_training_with_accumulation_follows_eager(optimized, tmp_path):
    model, x, fast, _ = optimized
    burnish.save(fast, tmp_path)
    finals = []
    for each in (copy.deepcopy(model), copy.deepcopy(fast), burnish.load(tmp_path, copy.deepcopy(model))):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            for batch in (x, x + 1, x[:100]):
                each(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        finals.append(each.state_dict())
    torch.testing.assert_close(finals[1], finals[0])
    torch.testing.assert_close(finals[2], finals[0])
    assert not torch.allclose(finals[0]["project.bias"], model.project.bias, atol=1e-5)
    assert burnish.explain(each).to_dict()["calls"] == {"tuned": 6, "other inputs": 3}
    assert x.is_cuda or flops(each, x) < flops(model, x) / 100


def test_a_call_without_gradients_is_right_too(optimized):
    model, x, fast, _ = optimized
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))


class Block(nn.Module):
    """The gradient of the first bias is zero but for rounding."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.25))
        self.second = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8))
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x, labels):
        logits = checkpoint(self.second, self.first(x), use_reentrant=False)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def block():
    return Block(), (torch.randn(24, 16, requires_grad=True), torch.randint(8, (24,)))


def llama():
    model = tiny_llama().train()
    return lambda ids: model(ids, labels=ids, use_cache=False), (torch.randint(64, (2, 9)),)


@pytest.mark.parametrize("make", [block, llama])
def test_regions_of_both_halves_are_replaced(make):
    model, args = make()
    with torch.no_grad(), Workload(model, args, {}, train=True) as workload:
        graphs, plan = captured_plan(workload)
        assert len(graphs) == 2 and not audit(graphs, plan, Tf32.NONE)
        workload.reset()
        checked = check_models(workload, {"": dropin(model, Variant(model, plan, eager_random=True).forward)})
        assert checked.caveat is None and checked.comparisons[""].fault is None
    with recording_calls() as calls:
        loss = dropin(model, Variant(model, plan).forward)(*args)["loss"]
        forward_calls = len(calls)
        loss.backward()
    assert 3 <= forward_calls <= len(calls) - 5


def test_a_fault_in_the_backward_alone_is_found():
    model, args = block()
    with torch.no_grad(), Workload(model, args, {}, train=True) as workload:
        graphs, plan = captured_plan(workload, "results[0] *= 1 + 1e-3 * (results[0].shape == (32, 16))")
        assert len(audit(graphs, plan, Tf32.NONE)) == 1
        workload.reset()
        fast = dropin(model, Variant(model, plan, eager_random=True).forward)
        assert "relative error" in check_models(workload, {"": fast}).comparisons[""].fault
        with torch.enable_grad():
            ours, theirs = ((workload.reset(), each(*args)["loss"])[1] for each in (fast, model))
    torch.testing.assert_close(ours, theirs)


def test_a_gradient_that_should_be_zero_is_still_checked():
    model, args = block()

    def skewed(x, labels):
        bias = model.first[0].bias.sum()
        outputs = model(x, labels)
        return outputs | {"loss": outputs["loss"] + 1e-3 * (bias - bias.detach())}

    with torch.no_grad(), Workload(model, args, {}, train=True) as workload:
        assert "relative error" in check_models(workload, {"": skewed}).comparisons[""].fault


@pytest.mark.parametrize(("free", "is_exact"), [(1 << 30, True), (0, False)])
def test_a_large_model_is_checked_in_float64_if_memory_allows(free, is_exact, monkeypatch):
    monkeypatch.setattr("burnish.judge.model_checks._MOST_WIDE_BYTES", 0)
    monkeypatch.setattr("burnish.judge.model_checks.free_bytes", lambda device: free)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).bfloat16()
    with torch.no_grad(), Workload(model, (torch.randn(4, 8).bfloat16(),), {}, train=True) as workload:
        assert (check_models(workload, {"": model}).caveat is None) == is_exact


def test_frozen_weights_need_no_memory_in_float64(monkeypatch):
    monkeypatch.setattr("burnish.judge.model_checks._MOST_WIDE_BYTES", 2000)
    monkeypatch.setattr("burnish.judge.model_checks.free_bytes", lambda device: 0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 64, bias=False).requires_grad_(False)).bfloat16()
    with torch.no_grad(), Workload(model, (torch.randn(4, 8).bfloat16(),), {}, train=True) as workload:
        assert check_models(workload, {"": model}).caveat is None


def test_in_bf16():
    model, args = block()
    _, report = optimize(model, args, train=True, precision="bf16", budget=0)
    assert [side["rejected"] for side in report["sides"]] == [None] * 4 and "gross" not in str(report["notes"])


def with_plan(model, args, statement="pass"):
    with torch.no_grad(), Workload(model, args, {}, train=True) as workload:
        return dropin(model, Variant(model, captured_plan(workload, statement)[1]).forward)


def test_dropout_draws_anew_at_its_rate_and_the_backward_has_the_same_mask():
    model, x = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.25)), torch.randn(256, 16)
    fast = with_plan(model, (x,))
    with recording_calls() as calls:
        first, second = fast(x), fast(x)
        (gradient,) = torch.autograd.grad(first.sum(), model[0].weight)
    kept = (first != 0).float()
    assert len(calls) == 3 and kept.mean() == pytest.approx(0.75, abs=0.02)
    assert ((first != 0) == (second != 0)).float().mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.02)
    torch.testing.assert_close(first, model[0](x) * kept / 0.75)
    torch.testing.assert_close(gradient, kept.T @ x / 0.75, atol=1e-4, rtol=1e-4)


def test_200_steps_in_bf16_stay_as_close_to_eager_as_eager_does_to_float32():
    start = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8))
    inputs = torch.randn(200, 32, 16)
    labels = (inputs @ torch.randn(16, 8)).argmax(-1)

    def losses(dtype, statement=None):
        model, found = copy.deepcopy(start).to(dtype), []
        model = with_plan(model, (inputs[0].to(dtype),), statement) if statement else model
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for x, label in zip(inputs, labels, strict=True):
            found.append(F.cross_entropy(model(x.to(dtype)).float(), label))
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(found).detach()

    eager = losses(torch.bfloat16)
    allowed = (eager - losses(torch.float32)).abs().mean()
    assert eager[-10:].mean() < eager[0] / 2
    assert (losses(torch.bfloat16, "pass") - eager).abs().mean() <= allowed
    stuck_row = "results[0][: int(results[0].shape == (8, 64))] = 0"  # of the last layer's gradient
    assert (losses(torch.bfloat16, stuck_row) - eager).abs().mean() > allowed


def test_in_transformers_trainer_with_lora_accumulation_and_ragged_batches(tmp_path):
    import peft

    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=4, task_type="CAUSAL_LM")).train()
    twin, calls = copy.deepcopy(model), []
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 4, "save_steps": 4}
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (100,)).split([*range(9, 17)])]

    def train(each):
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], learning_rate=1e-2, **options)
        return transformers.Trainer(each, arguments, train_dataset=rows).train().training_loss

    with model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        expected = train(model)
    twin.config.use_cache = False  # as Trainer sets it
    with staged():
        fast, report = optimize(twin, requests=calls, train=True)
    assert not any(side["rejected"] for side in report["sides"]) and "gross" not in str(report["notes"])
    with recording_calls() as launches:
        assert train(fast) == pytest.approx(expected, rel=1e-5)
    assert burnish.explain(fast).to_dict()["calls"] == {"tuned": 8} and len(launches) >= 8 * 10
    saved = peft.PeftModel.from_pretrained(tiny_llama(), tmp_path / "checkpoint-4")
    adapters = (peft.get_peft_model_state_dict(each) for each in (saved, model))
    torch.testing.assert_close(*adapters, atol=1e-4, rtol=1e-3)


RANK = """
import copy, sys, torch, torch.distributed as dist, burnish
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from support.models import flops, pooled

plan, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
torch.manual_seed(0)
model, x = pooled()
whole = copy.deepcopy(model)
((whole(x).square().sum() + whole(x + 1).square().sum()) / 2).backward()
for wrap in (DistributedDataParallel, fully_shard):
    fast = burnish.load(plan, copy.deepcopy(model))
    wrapped = wrap(fast)
    wrapped(x + rank).square().sum().backward()
    found = fast.project.weight.grad
    torch.testing.assert_close(found.full_tensor() if wrap is fully_shard else found, whole.project.weight.grad)
    assert flops(wrapped, x) < flops(model, x) / 100 and burnish.explain(fast).to_dict()["calls"] == {"tuned": 3}
dist.destroy_process_group()
"""


def test_two_ranks_with_ddp_and_fsdp2(tmp_path):
    burnish.save(optimize(Pooled(), (torch.randn(1024, 1024),), train=True)[0], tmp_path / "plan")
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", RANK, tmp_path / "plan", tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [each.wait(600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()

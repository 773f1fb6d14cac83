import copy
from dataclasses import replace

import pytest
import torch
import transformers

import burnish
from burnish.compiler.audit import audit
from burnish.compiler.buckets.requests import Request
from burnish.compiler.confirm import Contest
from burnish.compiler.generation import find_step
from burnish.compiler.identity import QuickKeys
from burnish.core.nouns import Plan
from burnish.core.precision import Tf32
from burnish.judge.model_checks import check_as_given
from burnish.judge.workload import Workload

from support import interpreter
from support.graphs import HOPPER
from support.plans import captured_plan, edited
from support.steps import Ragged, causal_lm, generation, in_form, paged_steps, plain_step, step_regions

IDS = torch.arange(1, 11).view(2, 5)


@pytest.mark.parametrize(
    ("kind", "layers", "batch", "form"), [("Llama", 1, 1, "persistent"), ("Qwen2", 2, 2, "launches")]
)
def test_generate_runs_the_kernels_for_every_token_and_gives_eagers_tokens(kind, layers, batch, form, device, tmp_path):
    folder = tmp_path / "plan" if (kind, device) == ("Llama", "cuda") else None
    expected, results = interpreter.call(generation, kind, layers, batch, form, folder, device=device)
    assert len({*expected[0][-5:]}) > 1
    # Four steps follow the prompt, each with its layers and the head.
    ran = {"regions": 4 * (layers + 1), "replays": 0, "runs_as": "burnish"}
    ran = {"regions": 0, "replays": 4, "runs_as": "burnish + CUDA graphs"} if device == "cuda" else ran
    assert results == [{"tokens": expected, "tuned": 4, "copies": 0, **ran}] * (1 + bool(folder))


def test_a_paged_cache_is_written_and_read_in_place(device):
    distance, seen = interpreter.call(paged_steps, device=device)
    assert distance < 1e-4 and seen["copies"] == 0
    assert (seen["regions"], seen["replays"]) == ((0, 3) if device == "cuda" else (6, 0))


def test_a_static_cache_is_not_copied_for_a_run_and_is_put_back():
    model = causal_lm("Llama")
    size, call = find_step(model, Request((IDS,), {"max_new_tokens": 70}))
    (cache,) = (each for each in call.kwargs.values() if isinstance(each, transformers.Cache))
    keys = cache.layers[1].keys.clone()
    assert size == (2, 128)

    def forgetful(**kwargs):
        outputs = model(**kwargs)
        cache.layers[1].values.zero_()
        return outputs

    with torch.no_grad(), Workload(model, call.args, call.kwargs) as workload:
        assert any(each is cache for each in workload.run(model).values()) and cache.get_seq_length() == 6
        checked = check_as_given(workload, {"right": model, "wrong": forgetful})
    assert cache.get_seq_length() == 5 and torch.equal(cache.layers[1].keys, keys)
    assert not checked.caveat and not checked.comparisons["right"].fault and checked.comparisons["wrong"].fault


@pytest.mark.parametrize(("written", "fault"), [("old.copy_(new)", None), ("pass", "output 0")])
def test_the_audit_checks_what_a_kernel_leaves_in_the_cache(written, fault):
    model, args = plain_step(Ragged, [3, 150])
    with torch.no_grad(), Workload(model, args, {}) as workload:
        (region,), (graphs, _) = step_regions(model, args), captured_plan(workload)
        honest, writes = edited(region.problem), in_form(region, HOPPER, "launches")[0].writes
        in_place = f"""
WRITES = {writes}
def forward_in_place(*inputs):
    results = forward(*inputs)
    for old, new in ((inputs[WRITES[at]], results[at]) for at in WRITES):
        {written}
    return results
"""
        plan = Plan({region.problem.key: replace(honest, source=honest.source + in_place)})
        faults = list(audit(graphs, plan, Tf32.NONE).values())
    assert [fault in each for each in faults] == [True] * bool(fault)


@pytest.fixture(scope="module")
def uncompiled():
    """Optimized for two batches. Only eager competes, so nothing is compiled."""
    model = causal_lm("Llama", layers=1)
    requests = [((IDS[:batch],), {"max_new_tokens": 9}) for batch in (1, 2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Contest, "prepare_baselines", lambda *_: None)
        return model, burnish.optimize(model, requests=requests, generate=True, budget=0, progress=False)


@pytest.mark.parametrize(
    ("ids", "options", "tuned"),
    [
        (IDS, {}, 2),
        (IDS[:1], {"cache_implementation": "static"}, 2),
        (IDS[:1], {"do_sample": True, "num_return_sequences": 2}, 2),
        (IDS[:1], {"num_beams": 2}, 0),
        (IDS.repeat(2, 1), {}, 0),
        (IDS.repeat(1, 13), {}, 0),
    ],
)
def test_only_calls_that_fit_a_tuned_cache_take_its_step(uncompiled, ids, options, tuned):
    tokens, before = [], burnish.explain(uncompiled[1]).to_dict()["calls"].get("tuned", 0)
    for each in uncompiled:
        torch.manual_seed(0)
        tokens.append(each.generate(ids, max_new_tokens=3, **options))
    assert torch.equal(*tokens)
    assert burnish.explain(uncompiled[1]).to_dict()["calls"].get("tuned", 0) - before == tuned


def test_a_loaded_plan_takes_the_same_steps(uncompiled, tmp_path):
    model, fast = uncompiled
    burnish.save(fast, tmp_path / "plan")
    loaded = burnish.load(tmp_path / "plan", model)
    for ids in (IDS, IDS[:1]):
        assert torch.equal(loaded.generate(ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3))
    assert burnish.explain(loaded).to_dict()["calls"] == {"other inputs": 2, "tuned": 4}


def test_a_returned_cache_is_the_callers_and_a_copy_generates_with_its_own_weights(uncompiled):
    model, fast = uncompiled
    outputs = fast.generate(IDS, max_new_tokens=3, return_dict_in_generate=True)
    (cache,) = (each for each in outputs.values() if isinstance(each, transformers.Cache))
    twin = copy.deepcopy(fast)
    twin.lm_head.weight.data.neg_()
    assert not torch.equal(twin.generate(IDS, max_new_tokens=4), model.generate(IDS, max_new_tokens=4))
    assert torch.equal(fast.generate(IDS, max_new_tokens=4), model.generate(IDS, max_new_tokens=4))
    assert cache.get_seq_length() == 7


@pytest.mark.parametrize(
    ("make", "kwargs", "options", "message"),
    [
        (lambda: torch.nn.Linear(5, 5), {}, {}, "causal language model of transformers, not Linear"),
        (lambda: causal_lm("Llama"), {"num_beams": 2}, {}, "Leave out beams"),
        (lambda: causal_lm("Llama"), {"max_new_tokens": 1}, {}, "ended after one token"),
        (lambda: causal_lm("Llama"), {"max_tokens": 1}, {}, "fails before any optimization.*max_tokens"),
        (lambda: causal_lm("Llama"), {}, {"train": True}, "does not go with `train`"),
        (lambda: causal_lm("Mistral", sliding_window=8), {}, {}, "StaticSlidingWindowLayer"),
    ],
)
def test_what_cannot_be_tuned_is_refused_with_its_cause(make, kwargs, options, message):
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.optimize(make(), (IDS,), {"max_new_tokens": 4} | kwargs, generate=True, **options)


class Holder:
    def __init__(self, length, is_static):
        self.keys = [torch.zeros(length)]
        if is_static:
            torch._dynamo.mark_static_address(self.keys[0])


def test_quick_keys_tell_caches_apart_and_follow_one_that_grows():
    keys, growing = QuickKeys(), Holder(4, False)
    short, long, again = (keys((), {"cache": Holder(length, True)}) for length in (4, 5, 4))  # each freed at once
    assert short == again != long
    before = keys((growing,), {})
    growing.keys[0] = torch.zeros(5)
    assert keys((growing,), {}) != before

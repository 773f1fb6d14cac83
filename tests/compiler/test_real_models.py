"""Models of transformers, as people call them."""

import copy

import pytest
import torch
import transformers

import burnish

from support.models import optimize, tiny_llama


def with_compiled_calls(call):
    """Its result, and how often Inductor's code ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    return result, sum("Call CompiledFxGraph" in event.name for event in profile.events())


def test_pretrained_distilgpt2_generates_the_same_tokens_compiled_and_from_a_plan(tmp_path):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"needs distilgpt2 from the Hugging Face hub: {error}")
    prompt = dict(tokenizer("The fastest way to multiply two matrices is", return_tensors="pt"))

    def generate(given):
        return given.generate(**prompt, max_new_tokens=12, min_new_tokens=12, do_sample=False, pad_token_id=50256)

    expected, compiled_calls = with_compiled_calls(lambda: generate(model))
    assert compiled_calls == 0 and expected.unique().numel() > 8
    fast, report = optimize(model, (), prompt)
    assert not any(side["rejected"] for side in report["sides"]) and not report["graph_breaks"]
    burnish.save(fast, tmp_path)
    for each in (fast, burnish.load(tmp_path, model)):
        assert torch.equal(generate(each), expected)
        tokens, compiled_calls = with_compiled_calls(lambda each=each: generate(each))
        assert torch.equal(tokens, expected) and compiled_calls == 12


def test_a_mask_a_cache_tied_weights_and_hooks():
    model, ids = tiny_llama(), torch.randint(64, (2, 9))
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    seen = []
    model.model.norm.register_forward_hook(lambda module, args, output: 2 * output)
    model.register_forward_hook(lambda *_: seen.append(None))
    with torch.no_grad():
        cache = model(ids[:, :8], attention_mask=mask[:, :8]).past_key_values
    call = {"input_ids": ids[:, 8:], "attention_mask": mask}
    fast, report = optimize(model, (), call | {"past_key_values": cache}, budget=0)
    assert cache.get_seq_length() == 8 and 0 < report["sides"][1]["error"] < 1e-5
    assert fast.lm_head.weight is fast.model.embed_tokens.weight
    seen.clear()
    with torch.no_grad():
        ours, theirs = (each(**call, past_key_values=copy.deepcopy(cache)) for each in (fast, model))
        fast(ids[:, 8:], past_key_values=ours.past_key_values)
    torch.testing.assert_close(ours.logits, theirs.logits)
    assert type(ours) is type(theirs) and ours.past_key_values.get_seq_length() == 10 and len(seen) == 3
    assert burnish.explain(fast).to_dict()["calls"] == {"tuned": 1, "other inputs": 1}


def test_under_the_users_autocast():
    model, ids = tiny_llama(), torch.randint(64, (2, 9))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        fast, report = optimize(model, (ids,), {"labels": ids})
        ours, theirs = (each(ids, labels=ids) for each in (fast, model))
    assert not any(side["rejected"] for side in report["sides"]) and not any(
        "gross" in each for each in report["notes"]
    )
    torch.testing.assert_close((ours.loss, ours.logits), (theirs.loss, theirs.logits), atol=1e-2, rtol=2e-2)

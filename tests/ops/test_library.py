"""What holds for every op. The cases come from its declaration."""

import doctest
import json
from functools import partial

import pytest
import torch
import triton
from torch.utils.flop_counter import FlopCounterMode

import burnish
from burnish.codegen import triton_api
from burnish.codegen.build import build_launches
from burnish.core.cuda_graphs import keeping_garbage
from burnish.judge.tolerance import compare_one
from burnish.ops.ahead import META, compile_ahead, rehearse
from burnish.ops.dispatch import REFERENCE, objection
from burnish.ops.registration import OPS
from burnish.ops.trial import Trial, drawn_gradients, evaluate
from burnish.report.op_bench import shown_argument
from burnish.report.op_library import describe, survey

from support import interpreter
from support.graphs import CARDS
from support.ops import faults
from support.whole_card import whole_card

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
SIZES = ("small", "model", "beyond")


def cases(size):
    return [(name, case) for name in OPS for case, each in OPS[name].op.cases.items() if each.size == size]


def first_case(name, size="small"):
    return next(case for each, case in cases(size) if each == name)


def assert_right(name, case, every_kernel, device):
    found = interpreter.call(faults, name, case, every_kernel, device=device)
    assert found and not {key: fault for key, fault in found.items() if fault}


@pytest.mark.parametrize(("name", "case"), cases("small"))
def test_the_shipped_kernel_matches_the_reference(name, case, device):
    assert_right(name, case, False, device)


@pytest.mark.parametrize("name", OPS)
def test_every_kernel_matches_the_reference(name, device):
    assert_right(name, first_case(name), True, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "case"), cases("model"))
def test_the_shipped_kernel_matches_at_a_models_size(name, case):
    compile_ahead(OPS[name].op, [case], every_kernel=False)
    with whole_card():  # a reference in float64 may take most of the card's memory
        assert_right(name, case, False, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "case"), [each for each in cases("model") if OPS[each[0]].op.cases[each[1]].batched])
def test_past_two_billion_elements_the_last_batch_equals_the_first(name, case):
    op, batched = OPS[name].op, OPS[name].op.cases[case].batched
    compile_ahead(op, [case], every_kernel=False)
    with whole_card():
        args = op.arguments(case, CUDA)
        function, grads = partial(OPS[name], kernel=op.choose(*args).name), drawn_gradients(op, args)
        copies = 2**31 // max(op.named(args)[each].numel() for each in batched) + 1
        large = [torch.cat([each] * copies) if key in batched else each for key, each in op.named(args).items()]
        smalls = evaluate(op, function, args, grads)
        founds = evaluate(op, function, large, [torch.cat([each] * copies) for each in grads])
        for index, (small, found) in enumerate(zip(smalls, founds, strict=True)):
            if index < op.output_count:
                assert torch.equal(found[-len(small) :], small)
            elif found.shape != small.shape:  # a gradient, whose sums may be split otherwise in a larger batch
                assert not compare_one(found[-len(small) :], small, None).fault
        del large, founds, found


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in OPS if OPS[name].op.deterministic])
def test_results_repeat_bit_for_bit(name):
    op = OPS[name].op
    args = op.arguments(first_case(name, "model"), CUDA)
    first, *others = (evaluate(op, OPS[name], args, drawn_gradients(op, args)) for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_an_op_replays_in_a_cuda_graph(name):
    op = OPS[name].op
    trial = Trial(op, op.arguments(first_case(name), CUDA))
    evaluate(op, OPS[name], trial.args, trial.grads)
    with keeping_garbage, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = evaluate(op, OPS[name], trial.args, trial.grads)
    for _ in range(2):
        for each in results:
            each.zero_()
        graph.replay()
        assert not trial.compare(results, backward=True).fault


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
@pytest.mark.parametrize("name", OPS)
def test_the_shipped_kernel_fits_every_card(name, card):
    op = OPS[name].op
    args = op.arguments(first_case(name, "model"), META)
    with triton_api.compiling_only(card.arch):
        kernel = op.choose(*args)
        if reason := objection(op, kernel, args):
            assert card.arch != 90 and "sm_" in reason and "sm_" in op.limits
            return
    binaries = build_launches(partial(rehearse, op, kernel, args), card.arch)
    assert len(binaries) > op.has_backward
    assert not any(faults := [each.objection(card) for each in binaries]), faults


def test_kernels_compiled_side_by_side_are_found_by_a_launch(monkeypatch):
    op = OPS["linear_recurrence"].op
    args = op.arguments("one_step", META)
    with triton_api.compiling_in_parallel(90):
        rehearse(op, op.kernels[0], args)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("compiled again"))
    with triton_api.compiling_only(90) as compiled:
        rehearse(op, op.kernels[0], args)
    assert [each.name for each in compiled] == ["recurrence_forward", "recurrence_backward"]


@pytest.mark.parametrize("name", OPS)
def test_the_registration_is_sound(name):
    op = OPS[name].op
    args = op.arguments(first_case(name), CPU)
    for place in op.learning(args) * op.has_backward:
        args[place].requires_grad_()
    assert set(torch.library.opcheck(OPS[name].forward, (*args, REFERENCE, True)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPS)
def test_an_op_compiles_as_one_graph_with_its_gradients(name, device):
    op = OPS[name].op
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: OPS[name](*args), fullgraph=True, backend="aot_eager")
    assert not Trial(op, op.arguments(first_case(name), torch.device(device))).check(compiled, backward=True).fault


@pytest.mark.parametrize("name", OPS)
def test_an_op_can_be_mapped_with_its_gradients(name):
    op = OPS[name].op

    def second_of_two(first, *rest):
        pair = torch.stack([torch.zeros_like(first), first], dim=1)
        return [each[1] for each in torch.vmap(lambda one: OPS[name](one, *rest), in_dims=1)(pair)]

    assert not Trial(op, op.arguments(first_case(name), CPU)).check(second_of_two, backward=True).fault


@pytest.mark.parametrize("name", [name for name in OPS if OPS[name].op.has_backward])
def test_a_wrong_gradient_is_noticed(name):
    op = OPS[name].op
    trial = Trial(op, op.arguments(first_case(name), CPU))
    skew = 0.01 if trial.args[0].itemsize > 2 else 0.1

    def skewed(first, *rest):
        return OPS[name](first + skew * (first - first.detach()), *rest)

    assert not trial.check(skewed, backward=False).fault
    assert "the gradient of" in trial.check(skewed, backward=True).fault


@pytest.mark.parametrize("name", [name for name in OPS if OPS[name].op.has_backward])
def test_gradients_are_the_same_under_a_dispatch_mode(name):
    op = OPS[name].op
    trial = Trial(op, op.arguments(first_case(name), CPU))
    plain = evaluate(op, OPS[name], trial.args, trial.grads)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(evaluate(op, OPS[name], trial.args, trial.grads), plain, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in OPS if not OPS[name].op.has_backward])
def test_an_op_without_a_backward_says_so(name):
    op = OPS[name].op
    args = op.arguments(first_case(name), CPU)
    for place in op.learning(args)[:1]:
        args[place].requires_grad_()
    outputs = OPS[name](*args)
    assert [each.requires_grad for each in outputs].count(True) == op.differentiable_outputs
    for each in outputs[: op.differentiable_outputs]:
        with pytest.raises(burnish.BurnishError, match=f"{name} has no backward"):
            each.backward(torch.ones_like(each))


@pytest.mark.parametrize("name", [name for name in OPS if OPS[name].op.lossy])
def test_a_lossy_op_reports_its_error(name):
    (row,) = survey(name, "cpu", measure=True, case=first_case(name))
    assert 0 < row["approximation_error"] < 1 and "is lossy" in describe([row], in_full=False)


@pytest.mark.parametrize("name", OPS)
def test_cases_back_what_the_table_says(name):
    op = OPS[name].op
    drawn = {size: [op.arguments(case, META) for each, case in cases(size) if each == name] for size in SIZES}
    assert {each.dtype for args in drawn["small"] for each in op.typed_tensors(args).values()} >= set(op.dtypes)
    assert not op.ragged or any(op.named(args)[op.ragged] is not None for args in drawn["small"])
    assert any(each.batched for each in op.cases.values())
    assert {kernel.backward is not None for kernel in op.kernels} == {op.has_backward}
    assert bool(op.limits) == bool(drawn["beyond"])
    with triton_api.compiling_only(90):
        assert all(objection(op, kernel, args) for args in drawn["beyond"] for kernel in op.kernels)
        assert not any(objection(op, op.choose(*args), args) for args in drawn["model"])


@pytest.mark.parametrize("name", OPS)
def test_the_example_runs(name):
    names = {"torch": torch, "burnish": burnish}
    example = doctest.DocTestParser().get_doctest(getattr(burnish.ops, name).__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", OPS)
def test_a_plain_call_skips_the_dispatcher_and_gives_the_same(name, monkeypatch):
    registered = OPS[name]
    op, args = registered.op, registered.op.arguments(first_case(name), CPU)
    grads = drawn_gradients(op, args)
    with torch.profiler.profile() as profile:
        observed = evaluate(op, registered, args, grads)
    assert f"burnish::{name}" in {event.name for event in profile.events()}
    monkeypatch.setattr(registered, "forward", None)
    monkeypatch.setattr(registered, "backward", None)
    torch.testing.assert_close(evaluate(op, registered, args, grads), observed, rtol=0, atol=0, equal_nan=True)


def test_a_recurrence_has_the_values_worked_out_by_hand():
    a, b = torch.tensor([0.5, 2.0, -1.0]), torch.tensor([1.0, 1.0, 4.0])
    assert burnish.ops.linear_recurrence(a, b, initial=torch.tensor(2.0)).tolist() == [2, 5, -1]
    assert burnish.ops.linear_recurrence(a, b, reverse=True).tolist() == [5.5, 9, 4]


def test_the_selective_scan_is_that_of_transformers_mamba():
    from transformers import MambaConfig
    from transformers.models.mamba.modeling_mamba import MambaMixer

    mixer = MambaMixer(MambaConfig(hidden_size=8, state_size=4, time_step_rank=2), layer_idx=0).eval()
    x = torch.randn(2, 9, 8)
    u, z = mixer.in_proj(x).mT.chunk(2, dim=1)
    u = mixer.act(mixer.conv1d(u)[..., :9])
    steps, B, C = mixer.x_proj(u.mT).split([2, 4, 4], dim=-1)
    delta = mixer.dt_proj.weight @ steps.mT
    y = burnish.ops.selective_scan(u, delta, -mixer.A_log.exp(), B.mT, C.mT, mixer.D, z, mixer.dt_proj.bias, True)
    torch.testing.assert_close(mixer.out_proj(y.mT), mixer(x))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda ops, t: ops.linear_recurrence(t(3), t(4)), r"a has shape \[3\], which does not broadcast"),
        (lambda ops, t: ops.linear_recurrence(t(4), t(4), dim=1), "no such dimension"),
        (lambda ops, t: ops.linear_recurrence(t(4).int(), t(4)), "int32"),
        (lambda ops, t: ops.selective_scan(t(1, 4, 5), t(1, 4, 5), t(3, 2), t(4, 2), t(4, 2)), "dim = 4"),
        (lambda ops, t: ops.selective_scan(t(1, 4, 5), t(1, 4, 5), t(4, 2), t(1, 3, 2, 5), t(4, 2)), "3 groups"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(burnish.BurnishError, match=words):
        call(burnish.ops, torch.ones)


@pytest.mark.parametrize("name", OPS)
def test_the_arguments_of_every_case_can_be_shown_as_json(name):
    op = OPS[name].op
    shown = [list(map(shown_argument, op.arguments(case, META))) for case in op.cases]
    assert len(json.loads(json.dumps(shown))) == len(op.cases)


def test_a_benchmark_row_has_a_time_and_a_peer(device):
    (row,) = survey("linear_recurrence", device, measure=True, case="resets")
    assert row["ms"] > 0 and row["speedup"] > 0 and row["peer"] and not row["faults"]

"""What holds for every op. The cases come from its declaration."""

from pathlib import Path

import pytest
import torch

import burnish
from burnish.codegen import triton_api
from burnish.codegen.binaries import usage_of
from burnish.codegen.build import Binary
from burnish.ops.declaration import is_float
from burnish.ops.dispatch import REFERENCE, objection
from burnish.ops.registration import OPS
from burnish.ops.trial import Trial, evaluate
from burnish.report.op_library import support_table, survey

from support import interpreter
from support.graphs import CARDS
from support.ops import faults

CPU = torch.device("cpu")


def cases(size):
    return [(name, case) for name in OPS for case, each in OPS[name].op.cases.items() if each.size == size]


def first_case(name):
    return next(iter(OPS[name].op.cases))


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
    assert_right(name, case, False, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "case"), [each for each in cases("model") if OPS[each[0]].op.cases[each[1]].batched])
def test_past_two_billion_elements_the_last_batch_equals_the_first(name, case):
    op = OPS[name].op
    args = op.arguments(case, torch.device("cuda"))
    copies = 2**31 // args[0].numel() + 1
    large = [
        torch.cat([each] * copies) if parameter in op.cases[case].batched else each
        for parameter, each in zip(op.signature.parameters, args, strict=True)
    ]
    for small, found in zip(evaluate(OPS[name], args), evaluate(OPS[name], large), strict=True):
        assert torch.equal(found[-len(small) :], small)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
@pytest.mark.parametrize("name", OPS)
def test_the_shipped_kernel_fits_every_card(name, card):
    op = OPS[name].op
    case = next(case for each, case in cases("model") if each == name)
    args = [each.to("meta") if isinstance(each, torch.Tensor) else each for each in op.arguments(case, CPU)]
    kernel = op.choose(*args)
    with triton_api.compiling_only(card.arch) as compiled:
        results = kernel.forward(True, *args)
        kept = results[0 if op.keeps_outputs else op.output_count :]
        kernel.backward(results[: op.differentiable_outputs], kept, *args)
    assert len(compiled) >= 2 and not objection(op, kernel, args)
    for each in compiled:
        (used, *_) = usage_of(each.asm["cubin"])
        assert not Binary(each.name, used.registers, used.stack_bytes, each.metadata.shared).objection(card)


@pytest.mark.parametrize("name", OPS)
def test_the_registration_is_sound(name):
    args = [each.requires_grad_() if is_float(each) else each for each in OPS[name].op.arguments(first_case(name), CPU)]
    assert set(torch.library.opcheck(OPS[name].forward, (*args, REFERENCE, True)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPS)
def test_an_op_compiles_as_one_graph_with_its_gradients(name, device):
    op = OPS[name].op
    compiled = torch.compile(lambda *args: OPS[name](*args), fullgraph=True, backend="aot_eager")
    assert not Trial(op, op.arguments(first_case(name), torch.device(device))).check(compiled, backward=True).fault


@pytest.mark.parametrize("name", OPS)
def test_a_wrong_gradient_is_noticed(name):
    op = OPS[name].op

    def skewed(first, *rest):
        return OPS[name](first + 0.01 * (first - first.detach()), *rest)

    trial = Trial(op, op.arguments(first_case(name), CPU))
    assert not trial.check(skewed, backward=False).fault
    assert "the gradient of" in trial.check(skewed, backward=True).fault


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


def test_a_benchmark_row_has_a_time_and_a_peer(device):
    (row,) = survey("linear_recurrence", device, measure=True, case="resets")
    assert row["ms"] > 0 and row["speedup"] > 0 and row["peer"] and not row["faults"]


def test_the_docs_table_is_that_of_the_declarations():
    assert support_table() in (Path(__file__).parents[2] / "docs" / "ops.md").read_text()

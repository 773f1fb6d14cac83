"""The generated kernels' derivatives, beyond the first that every op's tests cover."""

import pytest
import torch

import burnish
from burnish.codegen.build import build_launches
from burnish.ops.dispatch import REFERENCE
from burnish.ops.registration import OPS
from burnish.ops.tensor_product import launch
from burnish.ops.tensor_product.graph import Graph
from burnish.ops.tensor_product.passes import Task, couplings, passes

from support import interpreter
from support.graphs import HOPPER
from support.tensor_products import TANGLED, worst_error
from support.whole_card import whole_card

OP, SHIPPED = OPS["tensor_product"].op, launch.KERNELS[0].name


def test_a_double_backward_whose_passes_add_to_the_same_blocks(device):
    second = Task(TANGLED.text, "xywz", "xyw", False, True, launch.REGISTERS[SHIPPED] // 2)
    assert len(passes(list(couplings(TANGLED)), second)) == 3
    assert interpreter.call(worst_error, SHIPPED, 2, "xyw", device=device) < 1e-13


@pytest.mark.gpu
@pytest.mark.parametrize("learning", ["x", "y", "w", "xy", "xw", "yw", "xyw"])
def test_the_kernels_have_a_third_derivative_by_any_operands(learning):
    assert worst_error(SHIPPED, 3, learning, "cuda") < 1e-12


@pytest.mark.parametrize("wanted", "xyw")
def test_a_gradient_alone_compiles_without_its_operand(wanted):
    x, y, weight, paths, *_ = args = OP.arguments("uneven", torch.device("meta"))
    point = launch.present([x, y, weight, *OP.outputs(*args)])
    (built,) = build_launches(
        lambda: launch.differentiate(launch.REGISTERS[SHIPPED], paths, wanted, point, {}, None), 90
    )
    assert not built.objection(HOPPER)


@pytest.mark.parametrize(("order", "learning"), [(3, "xyw"), (2, "w")])
def test_higher_derivatives_follow_from_the_one_op(order, learning):
    assert worst_error(REFERENCE, order, learning, "cpu") < 1e-12


def test_the_double_backward_of_maces_messages_does_not_spill():
    x, y, weight, paths, senders, receivers, _ = args = OP.arguments("mace_messages", torch.device("meta"))
    settings = launch.present([x, y, weight, *OP.outputs(*args)]), launch.present([x, y, weight])
    graph = Graph(senders, receivers, len(x))
    built = build_launches(lambda: launch.differentiate(launch.REGISTERS[SHIPPED], paths, "xywz", *settings, graph), 90)
    assert [(each.stack_bytes, each.objection(HOPPER)) for each in built] == [(0, None)] * 2


def test_the_registration_of_the_derivatives_is_sound():
    x, y, weight, paths, *edges, _ = args = OP.arguments("hub", torch.device("cpu"))
    point = [each.requires_grad_() for each in (x, y, weight, OP.outputs(*args)[0].normal_())]
    given = (*point, None, None, None, None, *edges, paths, REFERENCE, "xyw")
    assert set(torch.library.opcheck(torch.ops.burnish.tensor_product_derivatives, given).values()) == {"SUCCESS"}


def test_the_peer_computes_the_same():
    args = OP.arguments("hub", torch.device("cpu"))
    torch.testing.assert_close(OP.peers[0].load()(*args), burnish.ops.tensor_product(*args))


@pytest.mark.gpu
@whole_card()
def test_messages_repeat_bit_for_bit_past_two_billion_weights():
    """Copies of one graph, side by side."""
    x, y, weight, paths, senders, receivers, _ = OP.arguments("mace_messages", torch.device("cuda"))
    found = []
    for copies in (1, 2**31 // weight.numel() + 2):
        shifts = len(x) * torch.arange(copies, device="cuda")[:, None]
        leaves = [each.repeat(copies, 1).requires_grad_() for each in (x, y, weight)]
        out = burnish.ops.tensor_product(*leaves, paths, (senders + shifts).flatten(), (receivers + shifts).flatten())
        by_x, _, by_weight = torch.autograd.grad(out, leaves, out.detach())
        found.append([each.detach().chunk(copies)[-1].clone() for each in (out, by_x, by_weight)])
    assert all(map(torch.equal, *found))

"""The declarations, and the functions that users call."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from burnish.codegen.sizes import cdiv
from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_floats, require_shape
from burnish.ops.declaration import Op, memory_bound, moved_bytes
from burnish.ops.registration import register
from burnish.ops.spiking import cases, launch, reference


def aggregate_steps(x: Tensor, group: int, beta: float = 0.9, dim: int = 0) -> Tensor:
    """Sums each `group` of time steps along `dim`. A step counts `beta` times as much as the next one.

    The last group may be shorter. A sum is what the group would add to a leaky membrane that never fires.

    >>> burnish.ops.aggregate_steps(torch.tensor([1.0, 0.0, 1.0, 1.0, 1.0]), group=3, beta=0.5)
    tensor([1.2500, 1.5000])
    """
    return _AGGREGATE(x, group, beta, dim)[0]


def integrate_and_fire(
    currents: Tensor,
    membrane: Tensor | None = None,
    *,
    group: int = 1,
    steps: int | None = None,
    preserve: bool = False,
    beta: float = 0.9,
    threshold: float = 1.0,
    reset: str = "subtract",
    surrogate: str = "fast_sigmoid",
    surrogate_scale: float = 25.0,
    dim: int = 0,
) -> tuple[Tensor, Tensor]:
    """Leaky integrate-and-fire neurons, with one current along `dim` for each `group` of time steps.

        u = decay * u + current, from `membrane` or from zero
        spike = u >= threshold
        u = u - threshold * spike, or u * (1 - spike), or u, as `reset` is "subtract", "zero" or "none"

    A group of k steps makes one update, with a decay of beta^k. With `preserve` it makes k, each with a decay of beta
    and the whole current. `steps` counts those of all groups, and is needed only if the last is shorter.

    It gives the spikes of every update, in the dtype of `currents`, and the last membrane, in float32 or wider.
    Both carry gradients. With z = surrogate_scale * (u - threshold), a spike's slope is surrogate_scale / 2 over
    (1 + |z|)^2 for "fast_sigmoid", and over 1 + (pi z / 2)^2 for "arctan".

    >>> burnish.ops.integrate_and_fire(torch.tensor([0.75, 0.25]), group=2, preserve=True, beta=0.5)
    (tensor([0., 1., 0., 0.]), tensor(0.4062))
    """
    spikes, last = _FIRE(
        currents, membrane, group, steps, preserve, beta, threshold, reset, surrogate, surrogate_scale, dim
    )
    return spikes, last


def _check_groups(name: str, tensor: Tensor, group: int, beta: float, dim: int) -> None:
    require_floats(**{name: tensor})
    if not -tensor.dim() <= dim < tensor.dim():
        raise BurnishError(f"dim is {dim}, and {name} of shape {list(tensor.shape)} has no such dimension.")
    if group < 1:
        raise BurnishError(f"group is {group}, and must be at least 1 step.")
    if not 0 <= beta <= 1:
        raise BurnishError(f"beta is {beta}, and must be from 0 to 1: it is the share that a step keeps.")


def _check_fire(*args: Any) -> None:
    call = launch.Neurons(*args)
    _check_groups("currents", call.currents, call.group, call.beta, call.dim)
    require_floats(membrane=call.membrane)
    require_shape("that of one step", reference.frame_shape(call.currents, call.dim), membrane=call.membrane)
    if call.input_steps < 0 or cdiv(call.input_steps, call.group) != call.groups:
        raise BurnishError(
            f"currents has {call.groups} groups, and {call.steps} steps do not make so many of {call.group}."
        )
    for name, choices in (("reset", reference.RESETS), ("surrogate", reference.SURROGATES)):
        if (given := getattr(call, name)) not in choices:
            raise BurnishError(f"{name} is {given!r}, and must be {' or '.join(map(repr, choices))}.")
    if not math.isfinite(call.threshold):
        raise BurnishError(f"threshold is {call.threshold}, and must be finite.")
    if not 0 < call.surrogate_scale < math.inf:
        raise BurnishError(f"surrogate_scale is {call.surrogate_scale}, and must be positive and finite.")


def _aggregate_cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """The backward does not read x."""
    return Cost(moved_bytes(args, outputs, False) * (1 + backward), 0, args[0].dtype)


_AGGREGATE = register(
    Op(
        reference.aggregate_steps,
        check=lambda *args: _check_groups("x", *args),
        outputs=launch.aggregate_outputs,
        kernels=[launch.AGGREGATE],
        choose=lambda *_: launch.AGGREGATE,
        cases=cases.AGGREGATE,
        cost=_aggregate_cost,
        cards=["H100", "H200"],
    )
)

_FIRE = register(
    Op(
        reference.integrate_and_fire,
        check=_check_fire,
        outputs=launch.fire_outputs,
        kernels=[launch.FIRE],
        choose=lambda *_: launch.FIRE,
        cases=cases.FIRE,
        cost=memory_bound,
        differentiable_outputs=2,
        limits=f"preserved groups of {launch.MOST_REPEATS} steps",
        cards=["H100", "H200"],
    )
)

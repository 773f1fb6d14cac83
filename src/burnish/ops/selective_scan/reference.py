"""The definition."""

import torch
import torch.nn.functional as F
from torch import Tensor


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
) -> tuple[Tensor, Tensor]:
    """Mamba's selective scan.

    Gives the output [batch, dim, length], rounded once to the dtype of `u`, and the last state [batch, dim, states],
    in float32 at least.
    """
    wide = torch.promote_types(u.dtype, torch.float32)
    batch, dim, length = u.shape
    x, rates, step_sizes = u.to(wide), A.to(wide), delta.to(wide)
    if delta_bias is not None:
        step_sizes = step_sizes + delta_bias.to(wide)[:, None]
    if delta_softplus:
        step_sizes = F.softplus(step_sizes)

    state, outputs = x.new_zeros(batch, dim, A.shape[1]), []
    writes, reads = (_by_step(each.to(wide), length) for each in (B, C))
    for x_t, step_t, write_t, read_t in zip(x.unbind(2), step_sizes.unbind(2), writes, reads, strict=True):
        state = (step_t[..., None] * rates).exp() * state + _times((step_t * x_t)[..., None], write_t)
        outputs.append(_times(state, read_t).sum(2))

    y = torch.stack(outputs, 2) if length else x
    if D is not None:
        y = y + D.to(wide)[:, None] * x
    if z is not None:
        y = y * F.silu(z.to(wide))
    return y.to(u.dtype), state


def _by_step(projection: Tensor, length: int) -> tuple[Tensor, ...]:
    """B or C as a [batch or 1, groups, states] for each step. A constant has a group for each channel."""
    if projection.dim() == 2:
        return (projection[None],) * length
    return (projection if projection.dim() == 4 else projection[:, None]).unbind(3)


def _times(by_channel: Tensor, by_group: Tensor) -> Tensor:
    groups = by_group.shape[1]
    grouped: Tensor = by_channel.unflatten(1, (groups, by_channel.shape[1] // max(groups, 1)))
    return (grouped * by_group[:, :, None]).flatten(1, 2)

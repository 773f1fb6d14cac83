"""The declaration, and the function that users call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_shape
from burnish.ops.declaration import Kernel, Op, moved_bytes
from burnish.ops.fused_experts import launch
from burnish.ops.fused_experts.op import INDICES, check_routing, share_in_use
from burnish.ops.fused_experts.routing import MOST_EXPERTS, Ids
from burnish.ops.fused_experts.waves import estimated
from burnish.ops.mixed_experts import reference
from burnish.ops.mixed_experts.cases import CASES
from burnish.ops.mixed_experts.packed import mixed_weights
from burnish.ops.mixed_experts.reference import GROUP
from burnish.ops.registration import register


def mixed_experts(
    hidden_states: Tensor, w1: tuple[Tensor, Tensor], w2: tuple[Tensor, Tensor], topk_weights: Tensor, topk_ids: Tensor,
    *, places: Tensor | None = None, w1_pool: Tensor | None = None, w2_pool: Tensor | None = None,
    activation: str = "silu",
) -> Tensor:  # fmt: skip
    """`fused_experts` on weights of four bits, with some experts read from a pool at full precision instead.

    w1, w2: the codes and scales that `quantize_experts` gives
    places: [experts], each one's index in the pool. With an index outside it, an expert runs in four bits
    w1_pool: [pooled, 2 * intermediate, hidden]
    w2_pool: [pooled, hidden, intermediate]

    >>> w1, w2 = torch.randn(4, 2 * 64, 64), torch.randn(4, 64, 64)
    >>> packed = burnish.ops.quantize_experts(w1), burnish.ops.quantize_experts(w2)
    >>> pool = dict(places=torch.tensor([-1, -1, 0, -1]), w1_pool=w1[2:3], w2_pool=w2[2:3])
    >>> burnish.ops.mixed_experts(torch.randn(10, 64), *packed, *torch.rand(10, 4).topk(2), **pool).shape
    torch.Size([10, 64])
    """
    if not all(isinstance(each, tuple | list) and len(each) == 2 for each in (w1, w2)):
        raise BurnishError("mixed_experts: w1 and w2 must each be the codes and scales that quantize_experts gives.")
    return _OP(hidden_states, *w1, *w2, topk_weights, topk_ids, places, w1_pool, w2_pool, activation)[0]


def _check(
    x: Tensor, w1_codes: Tensor, w1_scales: Tensor, w2_codes: Tensor, w2_scales: Tensor, weights: Tensor, ids: Tensor,
    places: Tensor | None, w1_pool: Tensor | None, w2_pool: Tensor | None, activation: str,
) -> None:  # fmt: skip
    check_routing(x, weights, ids, activation)
    require_dtype([x.dtype], w1_scales=w1_scales, w2_scales=w2_scales, w1_pool=w1_pool, w2_pool=w2_pool)
    require_dtype([torch.uint8], w1_codes=w1_codes, w2_codes=w2_codes)
    require_dimensions("[experts, intermediate / 64, hidden]", w2_scales=w2_scales)
    experts, inner, hidden = w2_scales.shape[0], w2_scales.shape[1] * GROUP, x.shape[1]
    if hidden % GROUP:
        raise BurnishError(f"hidden_states has {hidden} channels, and must have a multiple of {GROUP}.")
    require_shape(
        "[experts, hidden / 64, 2 * intermediate]", [experts, hidden // GROUP, 2 * inner], w1_scales=w1_scales
    )
    require_shape("[experts, intermediate / 64, hidden]", [experts, inner // GROUP, hidden], w2_scales=w2_scales)
    require_shape("that of its scales and 32", [*w1_scales.shape, GROUP // 2], w1_codes=w1_codes)
    require_shape("that of its scales and 32", [*w2_scales.shape, GROUP // 2], w2_codes=w2_codes)
    if not (places is None) == (w1_pool is None) == (w2_pool is None):
        raise BurnishError("places, w1_pool and w2_pool go together. Give all three, or none.")
    if w1_pool is not None:
        require_dtype(INDICES, places=places)
        require_shape("[experts]", [experts], places=places)
        require_shape("[pooled, 2 * intermediate, hidden]", [*w1_pool.shape[:1], 2 * inner, hidden], w1_pool=w1_pool)
        require_shape("[pooled, hidden, intermediate]", [*w1_pool.shape[:1], hidden, inner], w2_pool=w2_pool)


def _kernel(name: str, mixture: Callable[..., Tensor], *most_slots: int) -> Kernel:
    def forward(
        saves: bool, x: Tensor, w1_codes: Tensor, w1_scales: Tensor, w2_codes: Tensor, w2_scales: Tensor,
        shares: Tensor, ids: Tensor, places: Tensor | None, w1_pool: Tensor | None, w2_pool: Tensor | None,
        activation: str,
    ) -> list[Tensor]:  # fmt: skip
        w1, w2 = (
            mixed_weights(w1_codes, w1_scales, places, w1_pool),
            mixed_weights(w2_codes, w2_scales, places, w2_pool),
        )
        return [mixture(x, w1, w2, shares, Ids.of(ids, len(w1_codes)), activation)]

    return Kernel(name, forward, declines=lambda *args: launch.too_large(len(args[1]), args[5].numel(), *most_slots))


_SHORTER = launch.PORTABLE.gated[0], estimated(32, 2, 3, lines=64)
_DIRECT = _kernel("direct", launch.direct_mixture, launch.MOST_DIRECT_SLOTS)
_TILED = _kernel("waves-64", launch.PORTABLE.mixture)


def _choose(*args: Any) -> Kernel:
    return _DIRECT if launch.shares_few_experts(args[1].shape[0], args[5]) and not _DIRECT.declines(*args) else _TILED


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """As if the pool's experts were chosen as often as the others."""
    x, *packed, _, ids, _, w1_pool, w2_pool, _ = args
    experts, pooled = len(packed[0]), 0 if w1_pool is None else len(w1_pool)
    low, high = (moved_bytes(each, [], False) for each in (packed, [w1_pool, w2_pool]))
    read = share_in_use(experts, ids) * (low * max(0, 1 - pooled / max(experts, 1)) + high)
    flops = 2 * ids.numel() * 3 * packed[3].shape[1:].numel() * GROUP
    return Cost(moved_bytes(args, outputs, False) - low - high + int(read), flops, x.dtype)


_OP = register(
    Op(
        reference.mixed_experts,
        check=_check,
        outputs=lambda x, *_: [x.new_empty(x.shape)],
        kernels=[
            _DIRECT,
            _TILED,
            _kernel("waves-32", replace(launch.PORTABLE, gated=_SHORTER, plain=_SHORTER).mixture),
        ],
        choose=_choose,
        cases=CASES,
        cost=_cost,
        typed=("hidden_states",),
        compilable=False,
        limits=f"{MOST_EXPERTS} experts",
        cards=["H100", "H200"],
    )
)

"""The declaration, and the function that users call."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.core.cost import Cost
from burnish.core.errors import BurnishError
from burnish.core.torch_api import GROUPED_PRODUCT
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.declaration import Kernel, Op, Peer, fresh_compiler, moved_bytes
from burnish.ops.dispatch import first_willing
from burnish.ops.fused_experts import reference
from burnish.ops.fused_experts.cases import CASES
from burnish.ops.fused_experts.launch import DIRECT, TILINGS, shares_few_experts
from burnish.ops.fused_experts.routing import MOST_EXPERTS
from burnish.ops.registration import register

INDICES = torch.int32, torch.int64
_KERNELS = [DIRECT, *(each.kernel for each in TILINGS)]


def fused_experts(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, *,
    activation: str = "silu", expert_map: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The experts of a mixture-of-experts layer, with vLLM's layout.

        gate, up = the halves of w1[e] @ x
        out = the sum over a token's choices e of its weight * w2[e] @ (activation(gate) * up)

    hidden_states: [tokens, hidden]; the output has its shape and dtype
    w1: [experts, 2 * intermediate, hidden], with the gate's rows first
    w2: [experts, hidden, intermediate]
    topk_weights: [tokens, top_k], in any floating-point dtype
    topk_ids: [tokens, top_k], int32 or int64. An id outside [0, experts) is a remote expert, and adds nothing
    activation: "silu", "gelu" or "gelu_tanh"
    expert_map: [all ranks' experts], the place in w1 of each id, or -1. An id outside it is remote too

    >>> w1, w2 = torch.randn(4, 2 * 24, 16), torch.randn(4, 16, 24)
    >>> weights, ids = torch.randn(10, 4).softmax(1).topk(2)
    >>> burnish.ops.fused_experts(torch.randn(10, 16), w1, w2, weights, ids).shape
    torch.Size([10, 16])
    """
    return _OP(hidden_states, w1, w2, topk_weights, topk_ids, activation, expert_map)[0]


def check_routing(x: Tensor, weights: Tensor, ids: Tensor, activation: str) -> None:
    require_floats(hidden_states=x, topk_weights=weights)
    require_dtype(INDICES, topk_ids=ids)
    require_dimensions("[tokens, hidden]", hidden_states=x)
    require_dimensions("[tokens, top_k]", topk_ids=ids)
    require_shape("[tokens, top_k]", [x.shape[0], ids.shape[1]], topk_ids=ids, topk_weights=weights)
    check_activation(activation)


def check_activation(activation: str) -> None:
    if activation not in reference.ACTIVATIONS:
        raise BurnishError(f"activation is {activation!r}, and must be one of {', '.join(reference.ACTIVATIONS)}.")


def check_weights(w1: Tensor, w2: Tensor, hidden: int, dtype: torch.dtype) -> None:
    require_dtype([dtype], w1=w1, w2=w2)
    require_dimensions("[experts, hidden, intermediate]", w2=w2)
    experts, _, inner = w2.shape
    require_shape("[experts, hidden, intermediate]", [experts, hidden, inner], w2=w2)
    require_shape("[experts, 2 * intermediate, hidden]", [experts, 2 * inner, hidden], w1=w1)


def _check(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str, expert_map: Tensor | None
) -> None:
    check_routing(x, weights, ids, activation)
    check_weights(w1, w2, x.shape[1], x.dtype)
    if expert_map is not None:
        require_dtype(INDICES, expert_map=expert_map)
        require_dimensions("[all experts]", expert_map=expert_map)


def _choose(*args: Any) -> Kernel:
    return first_willing(_KERNELS if shares_few_experts(args[1].shape[0], args[3]) else _KERNELS[1:])(*args)


def share_in_use(experts: int, ids: Tensor) -> float:
    """Of the experts, if tokens choose evenly."""
    return float(1 - max(0, 1 - ids.shape[1] / max(experts, 1)) ** len(ids))


def _cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """An expert that no token chose is not read, though its gradient is written."""
    x, w1, w2, _, ids, *_ = args
    unread = int((1 - share_in_use(len(w1), ids)) * (w1.numel() + w2.numel()) * x.itemsize)
    flops = 2 * ids.numel() * 3 * w2.shape[1:].numel() * (3 if backward else 1)
    return Cost(moved_bytes(args, outputs, backward) - unread * (1 + backward), flops, x.dtype)


def grouped_products(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str = "silu", *_: Any
) -> Tensor:
    """The peer, on `torch._grouped_mm` and without a host sync. It knows no remote experts."""
    experts, order = ids.flatten().int().sort()
    ends = torch.searchsorted(experts, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
    gate, up = GROUPED_PRODUCT(x[order // ids.shape[1]], w1.mT, ends).chunk(2, dim=1)
    rows = GROUPED_PRODUCT(reference.ACTIVATIONS[activation](gate) * up, w2.mT, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    chosen: Tensor = rows[places.view(ids.shape)]
    if torch.compiler.is_compiling():  # which fuses a sum with the gather, and a product not
        return (weights[..., None] * chosen).sum(1).to(x.dtype)
    return torch.bmm(weights.to(x.dtype)[:, None], chosen)[:, 0]


def _compile_grouped_products() -> Callable[..., Any]:
    return fresh_compiler()(grouped_products)


def _load_vllm() -> Callable[..., Any]:
    theirs = importlib.import_module("vllm.model_executor.layers.fused_moe").fused_experts
    return lambda *args: theirs(*args[:5], expert_map=args[6])


_OP = register(
    Op(
        reference.fused_experts,
        check=_check,
        outputs=lambda x, *_: [x.new_empty(x.shape)],
        kernels=_KERNELS,
        choose=_choose,
        cases=CASES,
        cost=_cost,
        peers=[
            Peer("torch", lambda: grouped_products, "torch._grouped_mm"),
            Peer("torch", _compile_grouped_products, "compiled _grouped_mm"),
            Peer("vllm", _load_vllm),
        ],
        typed=("hidden_states", "w1", "w2"),
        autocast=("hidden_states", "w1", "w2"),
        compilable=False,
        limits=f"{MOST_EXPERTS} experts",
        cards=["H100", "H200"],
    )
)

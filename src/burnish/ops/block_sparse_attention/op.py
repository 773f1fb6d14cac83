"""The declaration, and the function that users call."""

from typing import Any

from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_floats
from burnish.ops.attention.declaring import HALVES, WIDEST_HEAD, cost_of, cudnn, like_q, require_self_attention
from burnish.ops.attention.hopper import declines_teams
from burnish.ops.attention.reference import dense
from burnish.ops.block_sparse_attention import reference
from burnish.ops.block_sparse_attention.cases import CASES
from burnish.ops.block_sparse_attention.skipping import ON_DEMAND, PREFETCHING
from burnish.ops.declaration import Kernel, Lossy, Op, Peer
from burnish.ops.dispatch import first_willing
from burnish.ops.registration import register


def block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, thresholds: Tensor, *, scale: float | None = None
) -> Tensor:
    """Causal attention that leaves out each tile of 128 queries and 64 keys whose scores are all low. It is lossy.

    q: [batch, tokens, heads, dim]
    k, v: [batch, tokens, kv_heads, dim]
    thresholds: [heads, tiles of queries], from `calibrate_thresholds`. Later tiles take the last column

    A tile is left out if its largest scaled score is below the threshold, unless it touches the diagonal. Thresholds
    of -inf give dense attention.

    >>> q, k, v = torch.randn(3, 1, 512, 2, 32)
    >>> thresholds = burnish.ops.calibrate_thresholds([(q, k)], keep=2)
    >>> burnish.ops.block_sparse_attention(q, k, v, thresholds).shape
    torch.Size([1, 512, 2, 32])
    """
    return _OP(q, k, v, thresholds, scale)[0]


def _check(q: Tensor, k: Tensor, v: Tensor, thresholds: Tensor, scale: float | None) -> None:
    require_self_attention(q, k, v, scale)
    require_floats(thresholds=thresholds)
    if thresholds.dim() != 2 or thresholds.shape[0] != q.shape[2] or thresholds.shape[1] == 0:
        raise BurnishError(
            f"thresholds has shape {list(thresholds.shape)}, and must have [heads, tiles of queries], "
            f"with {q.shape[2]} heads and at least one tile."
        )


def _in_teams(saves: bool, *args: Any) -> list[Tensor]:
    from burnish.ops.block_sparse_attention import teams  # Gluon is slow to import

    return teams.forward(*args)


_KERNELS = [Kernel("teams", _in_teams, declines=declines_teams), PREFETCHING, ON_DEMAND]
_OP = register(
    Op(
        reference.block_sparse_attention,
        check=_check,
        outputs=like_q,
        kernels=_KERNELS,
        choose=first_willing(_KERNELS),
        cases=CASES,
        # The first product alone is certain, for half the keys.
        cost=lambda args, outputs, backward: cost_of(args, outputs, backward, args[0].shape[1] / 4),
        peers=[Peer("torch", lambda: lambda q, k, v, _, scale: cudnn(q, k, v, True, scale), "dense cuDNN")],
        dtypes=HALVES,
        typed=["q"],
        autocast=["q", "k", "v"],
        compilable=False,
        lossy=Lossy("skips tiles of low scores", lambda q, k, v, _, scale: dense(q, k, v, True, scale)),
        limits=f"dim ≤ {WIDEST_HEAD}",
        cards=["H100", "H200"],
    )
)

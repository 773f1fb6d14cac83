"""The declaration, and the function that users call."""

from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_floats, require_shape
from burnish.ops.declaration import Op, memory_bound
from burnish.ops.linear_recurrence import reference
from burnish.ops.linear_recurrence.cases import CASES
from burnish.ops.linear_recurrence.walk import WALKS
from burnish.ops.registration import register


def linear_recurrence(
    a: Tensor, b: Tensor, dim: int = -1, initial: Tensor | None = None, reverse: bool = False
) -> Tensor:
    """Every h_t = a_t * h_{t-1} + b_t along `dim`, in the shape and dtype of `b`.

    `a` broadcasts to `b`. The state before the first step is `initial`, shaped as `b` without `dim`, or else zero.
    With `reverse`, the first step is the last index, and h_t = a_t * h_{t+1} + b_t.

    >>> burnish.ops.linear_recurrence(torch.tensor(0.5), torch.ones(3))
    tensor([1.0000, 1.5000, 1.7500])
    """
    return _OP(a, b, dim, initial, reverse)[0]


def _check(a: Tensor, b: Tensor, dim: int, initial: Tensor | None, reverse: bool) -> None:
    require_floats(a=a, b=b, initial=initial)
    if not -b.dim() <= dim < b.dim():
        raise BurnishError(f"dim is {dim}, and b of shape {list(b.shape)} has no such dimension.")
    pairs = zip(reversed(a.shape), reversed(b.shape), strict=False)
    if a.dim() > b.dim() or any(ours != theirs and ours != 1 for ours, theirs in pairs):
        raise BurnishError(f"a has shape {list(a.shape)}, which does not broadcast to that of b, {list(b.shape)}.")
    step = [size for index, size in enumerate(b.shape) if index != dim % b.dim()]
    require_shape("that of b without dim", step, initial=initial)


_OP = register(
    Op(
        reference.linear_recurrence,
        check=_check,
        outputs=lambda a, b, *_: [b.new_empty(b.shape)],
        kernels=list(WALKS.values()),
        choose=lambda *_: WALKS[4],
        cases=CASES,
        cost=memory_bound,
        keeps_outputs=True,
        compilable=False,
        cards=["H100", "H200"],
    )
)

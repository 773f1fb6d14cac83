"""The declaration, and the function that users call."""

from collections.abc import Callable

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.declaration import FLOATS, Op, Peer, fresh_compiler, memory_bound
from burnish.ops.gather_scatter import reference
from burnish.ops.gather_scatter.cases import CASES
from burnish.ops.gather_scatter.launch import WALKS
from burnish.ops.registration import register


def gather_scatter(
    x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor | None = None, *, size: int | None = None
) -> Tensor:
    """out[targets[e]] += weights[e] * x[sources[e]], from zeros of [size, channels] in the dtype of `x`.

    `x` is [nodes, channels], and `size` is `nodes` unless it is given. The edges may come in any order. `weights` is
    [edges], [edges, 1] or [edges, channels]. A negative index counts from the end, and an edge with any other index
    out of range adds nothing.

    >>> x, sources, targets = torch.tensor([[1.0], [10.0]]), torch.tensor([0, 1, 1]), torch.tensor([2, 2, 0])
    >>> burnish.ops.gather_scatter(x, sources, targets, torch.tensor([1.0, 2.0, 3.0]), size=3).flatten()
    tensor([30.,  0., 21.])
    """
    return _OP(x, sources, targets, weights, size)[0]


def _check(x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor | None, size: int | None) -> None:
    require_floats(x=x, weights=weights)
    require_dtype([torch.int32, torch.int64], sources=sources, targets=targets)
    require_dimensions("[nodes, channels]", x=x)
    require_dimensions("[edges]", sources=sources)
    require_shape("[edges]", sources.shape, targets=targets)
    edges, channels = sources.shape[0], x.shape[1]
    if weights is not None and tuple(weights.shape) not in ((edges,), (edges, 1), (edges, channels)):
        wanted = f"[edges], [edges, 1] or [edges, channels], here with {edges} edges and {channels} channels"
        raise BurnishError(f"weights has shape {list(weights.shape)}, and must have {wanted}.")
    if size is not None and size < 0:
        raise BurnishError(f"size is {size}, and must not be negative.")


def _outputs(x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor | None, size: int | None) -> list[Tensor]:
    return [x.new_empty(x.shape[0] if size is None else size, x.shape[1])]


def _inductor() -> Callable[..., Tensor]:
    """What a model would write, which Inductor fuses into one kernel of scalar atomics."""

    def plain(x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor | None, size: int | None) -> Tensor:
        sent = x[sources] if weights is None else x[sources] * weights.reshape(len(sources), -1)
        return _outputs(x, sources, targets, weights, size)[0].zero_().index_put((targets,), sent, accumulate=True)

    return fresh_compiler()(plain)


_KERNELS = [each.kernel for each in WALKS]
_OP = register(
    Op(
        reference.gather_scatter,
        check=_check,
        outputs=_outputs,
        kernels=_KERNELS,
        choose=lambda *_: _KERNELS[0],
        cases=CASES,
        cost=memory_bound,
        peers=[Peer("torch", _inductor, "torch.compile")],
        dtypes=[*FLOATS, torch.float64],
        costly_gradient="weights",
        deterministic=False,
        cards=["H100", "H200"],
    )
)

"""The declaration, and the function that users call."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from burnish.core.errors import BurnishError
from burnish.ops.arguments import require_dimensions, require_dtype, require_floats, require_shape
from burnish.ops.declaration import Op, Peer, memory_bound
from burnish.ops.registration import register
from burnish.ops.tensor_product import cases, coefficients, derivatives, launch, reference
from burnish.ops.tensor_product.paths import decoded


def tensor_product(
    x: Tensor,
    y: Tensor,
    weight: Tensor | None,
    paths: str,
    senders: Tensor | None = None,
    receivers: Tensor | None = None,
    nodes: int | None = None,
) -> Tensor:
    """The function behind `burnish.nn.TensorProduct`, whose attribute `paths` says which product is meant.

    x: [rows, irreps_in1.dim]
    y: [rows, irreps_in2.dim]
    weight: [rows, weight_numel], or [weight_numel] for all rows, or None if no path has weights
    senders, receivers: [rows], int32 or int64, in any order. They make a row an edge, which reads x[sender] and adds
        to out[receiver]. Then x has a row for each node
    nodes: how many receive, if not len(x)

    >>> import burnish.nn
    >>> paths = burnish.nn.TensorProduct("1o", "1o", "1e", [(0, 0, 0, "uuu", False, 2.0)]).paths
    >>> burnish.ops.tensor_product(torch.tensor([[1.0, 0, 0]]), torch.tensor([[0, 1.0, 0]]), None, paths)
    tensor([[0., 0., 1.]])
    """
    return _OP(x, y, weight, paths, senders, receivers, nodes)[0]


def cartesian_basis(degree: int) -> Tensor:
    """The float64 matrix [2l + 1, 2l + 1] that turns e3nn's components into those of `basis="cartesian"`."""
    if degree < 0:
        raise BurnishError(f"degree is {degree}, and cannot be negative.")
    return torch.tensor(coefficients.cartesian_from_spherical(degree))


def _check(x: Tensor, y: Tensor, weight: Tensor | None, paths: str, *graph: Any) -> None:
    product = decoded(paths)
    require_floats(x=x)
    require_dtype([x.dtype], y=y, weight=weight)
    require_dimensions("[rows, features]", x=x, y=y)
    rows = y.shape[0]
    _check_graph(rows, *graph)
    require_shape(f"[rows, {product.in1}]", (rows if graph[0] is None else x.shape[0], product.in1.dim), x=x)
    require_shape(f"[rows, {product.in2}]", (rows, product.in2.dim), y=y)
    if weight is not None:
        shape = (product.weight_numel,) if weight.dim() == 1 else (rows, product.weight_numel)
        require_shape("[rows, weight_numel] or [weight_numel]", shape, weight=weight)
    elif product.weight_numel:
        raise BurnishError(f"weight is None, and the paths take {product.weight_numel} weights.")


def _check_graph(edges: int, senders: Tensor | None, receivers: Tensor | None, nodes: int | None) -> None:
    if (senders is None) != (receivers is None) or (senders is None and nodes is not None):
        raise BurnishError("a graph needs both senders and receivers.")
    require_dtype([torch.int32, torch.int64], senders=senders, receivers=receivers)
    require_shape("[edges], as y has rows", (edges,), senders=senders, receivers=receivers)
    if nodes is not None and (nodes < 0 or (nodes == 0 and edges > 0)):
        raise BurnishError(f"nodes is {nodes}, which is too few to receive {edges} edges.")


def _outputs(x: Tensor, y: Tensor, weight: Tensor | None, paths: str, *graph: Any) -> list[Tensor]:
    nodes = graph[-1]
    return [x.new_empty((x.shape[0] if nodes is None else nodes, decoded(paths).out.dim))]


def _e3nn() -> Callable[..., Tensor]:
    o3 = importlib.import_module("e3nn.o3")

    @functools.cache
    def module(paths: str, shares_weights: bool, dtype: torch.dtype, device: torch.device) -> Any:
        product, default = decoded(paths), torch.get_default_dtype()
        if product.basis != "spherical":
            raise BurnishError("e3nn has no Cartesian product.")
        torch.set_default_dtype(dtype)  # to which e3nn rounds its coefficients
        try:
            return o3.TensorProduct(
                str(product.in1), str(product.in2), str(product.out),
                [(*each[:5], each.path_weight**2) for each in product.instructions],
                irrep_normalization="none", path_normalization="none",
                internal_weights=False, shared_weights=shares_weights,
            ).to(device)  # fmt: skip
        finally:
            torch.set_default_dtype(default)

    def call(x: Tensor, y: Tensor, weight: Tensor | None, paths: str, *graph: Any) -> Tensor:
        senders, receivers, nodes = graph
        product = module(paths, weight is None or weight.dim() == 1, x.dtype, x.device)
        out: Tensor = product(x if senders is None else x.index_select(0, senders), y, weight)
        if senders is not None:
            out = out.new_zeros((len(x) if nodes is None else nodes, out.shape[1])).index_add_(0, receivers, out)
        return out

    return call


_OP = register(
    Op(
        reference.tensor_product,
        check=_check,
        outputs=_outputs,
        kernels=launch.KERNELS,
        choose=lambda *_: launch.KERNELS[0],
        cases=cases.CASES,
        cost=memory_bound,
        peers=[Peer("e3nn", _e3nn)],
        dtypes=(torch.float32, torch.float64),
        compilable=False,
        gradients=derivatives.gradients,
        limits=launch.LIMITS,
        cards=["H100", "H200"],
    )
)

"""Launches of `edges.cu`. No message is stored: a row is read where it lies and added where it belongs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burnish.codegen.nvrtc import Argument
from burnish.codegen.sizes import cdiv, next_power_of_2
from burnish.ops.cuda_source import CudaSource
from burnish.ops.declaration import Kernel

THREADS = 128  # as in `packs.cuh`
_SOURCE = CudaSource.read("burnish.ops.gather_scatter", "packs.cuh", "edges.cu")


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and fit for loads of up to 32 bytes."""
    is_fit = tensor.is_contiguous() and tensor.data_ptr() % 32 == 0
    return tensor if is_fit else tensor.clone(memory_format=torch.contiguous_format)


def sum_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


@dataclass(frozen=True)
class Walk:
    lanes: int
    """The most threads that share an edge. With 8, a slab is one 128-byte line of each row of sums."""
    edges: int
    """The most that a team walks, a power of two. Longer walks save atomics on sorted edges, but leave fewer teams."""

    @property
    def kernel(self) -> Kernel:
        return Kernel(f"walk-{self.lanes}x{self.edges}", self._forward, self._backward)

    def scatter(self, x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor | None, size: int) -> Tensor:
        out = x.new_zeros(size, x.shape[1], dtype=sum_dtype(x))
        vector, lanes, constants = self._compiled_for(x, sources, targets, weights)
        if weights is not None and constants["PER_CHANNEL"]:
            weights = aligned(weights)
        walk = min(self.edges, 4 * lanes)  # so a block lists at most four edges for each thread
        blocks = cdiv(cdiv(len(sources), walk) * lanes, THREADS)
        args = *_graph(x, sources, targets), out, size, weights, 0 if weights is None else weights.stride(0)
        slabs = cdiv(x.shape[1], lanes * vector)
        sizes, shared = (walk.bit_length() - 1, blocks), THREADS // lanes * (walk + 1) * (16 + out.itemsize)
        _SOURCE.launch("scatter_messages", slabs * blocks, THREADS, *args, *sizes, shared_bytes=shared, **constants)
        return out.to(x.dtype)

    def weight_gradient(self, x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor, grad: Tensor) -> Tensor:
        out = weights.new_empty(weights.shape)
        _, lanes, constants = self._compiled_for(x, sources, targets, weights)
        args = *_graph(x, sources, targets), aligned(grad), len(grad), out
        _SOURCE.launch("multiply_ends", cdiv(len(sources) * lanes, THREADS), THREADS, *args, **constants)
        return out

    def _compiled_for(
        self, x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor | None
    ) -> tuple[int, int, dict[str, Any]]:
        """The channels of a thread, the threads of a team, and all constants."""
        vector = math.gcd(x.shape[1], 16 // sum_dtype(x).itemsize)
        lanes = min(self.lanes * 4 // max(vector, x.itemsize // 2), 32, next_power_of_2(x.shape[1] // vector))
        constants: dict[str, Any] = {
            "Real": x.dtype,
            "Sum": sum_dtype(x),
            "Weight": (x if weights is None else weights).dtype,
            "Source": sources.dtype,
            "Target": targets.dtype,
            "WEIGHTED": weights is not None,
            "PER_CHANNEL": weights is not None and weights.numel() > len(sources),
        }
        return vector, lanes, constants | {"VECTOR": vector, "LANES": lanes}

    def _forward(
        self, saves: bool, x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor | None, size: int | None
    ) -> list[Tensor]:
        return [self.scatter(x, sources, targets, weights, len(x) if size is None else size)]

    def _backward(
        self, grads: Sequence[Tensor], kept: Sequence[Tensor],
        x: Tensor, sources: Tensor, targets: Tensor, weights: Tensor | None, size: int | None, spares: bool = False,
    ) -> list[Tensor | None]:  # fmt: skip
        """The gradient of `x` is the same op along the reversed edges."""
        if size == 0:  # the kernels read row 0 for an edge that is out of range
            return [None if each is None else each.new_zeros(each.shape) for each in (x, None if spares else weights)]
        grad = aligned(grads[0])
        dx = self.scatter(grad, targets, sources, weights, len(x))
        return [dx, None if weights is None or spares else self.weight_gradient(x, sources, targets, weights, grad)]


def _graph(x: Tensor, sources: Tensor, targets: Tensor) -> tuple[Argument, ...]:
    """The arguments that both kernels begin with."""
    return sources, sources.stride(0), targets, targets.stride(0), len(sources), aligned(x), *x.shape


WALKS = Walk(8, 16), Walk(8, 8), Walk(8, 32)
"""The first is shipped."""

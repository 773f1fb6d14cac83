"""The kernels of a linear layer with weights of four bits, whatever their format."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.cost import Cost
from burnish.ops.declaration import Kernel, Peer, moved_bytes

HEADERS = ("four_bit/instructions.cuh", "four_bit/tile.cuh", "four_bit/arrivals.cuh")

_FEW_ROWS = 64  # every 16 decode the weights again, where dequantizing moves nine times their bytes once


@dataclass(frozen=True)
class Format:
    """Each function takes all of the op's arguments, which begin with x and the codes, and end with the bias."""

    dequantize: Callable[..., Tensor]
    """[outputs, inputs] in the dtype of x, with any strides."""
    for_few_rows: Mapping[str, Callable[..., Sequence[Tensor]]]
    """Forwards that decode the codes on their way to the tensor cores, by name."""
    few_rows_decline: Callable[..., str | None] = lambda *_: None

    def kernels(self) -> list[Kernel]:
        """The first is shipped for few rows, and the last for everything else."""
        few = [Kernel(name, each, self._backward, declines=self._declines) for name, each in self.for_few_rows.items()]
        return [*few, Kernel("dequantize-first", self._dequantize_first, self._backward)]

    def cublas(self) -> Peer:
        """The layer as it was before it was quantized."""

        def load() -> Callable[..., Tensor]:
            weights: list[Tensor] = []

            def call(x: Tensor, *rest: Any) -> Tensor:
                if not weights:
                    weights.append(self.dequantize(x, *rest).contiguous())
                return F.linear(x, weights[0], rest[-1])

            return call

        return Peer("torch", load, "cuBLAS on 16-bit weights")

    def _declines(self, x: Tensor, *rest: Any) -> str | None:
        if x.itemsize != 2 or x.shape[-1] % 32:
            return "x must be fp16 or bf16, with a multiple of 32 inputs"
        if rest[0].numel() * rest[0].itemsize >= 2**34:
            return "the scales of 16 GB of codes may be too many for 32-bit offsets"
        return self.few_rows_decline(x, *rest)

    def _dequantize_first(self, saves: bool, x: Tensor, *rest: Any) -> list[Tensor]:
        rows, weight, bias = x.reshape(-1, x.shape[-1]), self.dequantize(x, *rest), rest[-1]
        out = x.new_empty(*x.shape[:-1], len(weight))  # autograd would forbid changing a view in place
        if bias is None:
            torch.mm(rows, weight.T, out=out.view(len(rows), -1))
        else:
            torch.addmm(bias, rows, weight.T, out=out.view(len(rows), -1))
        return [out]

    def _backward(self, grads: Sequence[Tensor], kept: Sequence[Tensor], x: Tensor, *rest: Any) -> list[Tensor | None]:
        grad = grads[0].reshape(count_rows(x), -1)
        return [(grad @ self.dequantize(x, *rest)).view(x.shape), None if rest[-1] is None else grad.sum(0)]


def by_rows(kernels: Sequence[Kernel]) -> Callable[..., Kernel]:
    """An op's `choose`, among `Format.kernels`."""

    def choose(x: Tensor, *rest: Any) -> Kernel:
        # Every kernel saves the same for the backward, so a symbolic size needs no guard.
        is_few = isinstance(rows := count_rows(x), int) and rows <= _FEW_ROWS
        return kernels[0] if is_few and not kernels[0].declines(x, *rest) else kernels[-1]

    return choose


def cost(args: Sequence[Any], outputs: Sequence[Tensor], backward: bool) -> Cost:
    """The weights get no gradient, so a backward repeats the forward's traffic and products."""
    passes, flops = 1 + backward, 2 * outputs[0].numel() * args[0].shape[-1]
    return Cost(passes * moved_bytes(args, outputs, False), passes * flops, args[0].dtype)


def aligned(tensor: Tensor | None) -> Tensor | None:
    """Contiguous, and fit for loads of 16 bytes."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def count_rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])

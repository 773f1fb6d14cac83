"""The kernels of a linear layer with weights of four bits, whatever their format."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.codegen import triton_api
from burnish.codegen.nvrtc import Argument
from burnish.codegen.sizes import cdiv
from burnish.core.cost import Cost
from burnish.ops.cuda_source import Constant, CudaSource
from burnish.ops.declaration import Kernel, Peer, moved_bytes

HEADERS = ("four_bit/instructions.cuh", "four_bit/tile.cuh", "four_bit/arrivals.cuh")

_MOST_SKINNY_ROWS = 64  # every 16 decode the weights again, where dequantizing moves nine times their bytes once
_STEP, _MOST_SPLITS = 256, 16
_PROCESSORS = 132  # an H100's. Being fixed, it gives every card the same order of sums


@dataclass(frozen=True)
class Skinny:
    """A format's share of a launch of `skinny.cuh`."""

    source: CudaSource
    name: str
    outputs: int
    group_size: int
    """Consecutive inputs that share a scale."""
    table_bytes: int
    has_zeros: bool
    arguments: Sequence[Argument]
    constants: dict[str, Constant]


@dataclass(frozen=True)
class Format:
    """Each function takes all of the op's arguments, which begin with x and the codes, and end with the bias."""

    dequantize: Callable[..., Tensor]
    """[outputs, inputs] in the dtype of x, with any strides."""
    skinny: Callable[..., Skinny]
    skinny_declines: Callable[..., str | None] = lambda *_: None

    def kernels(self, own: Mapping[str, Callable[..., Sequence[Tensor]]] | None = None) -> list[Kernel]:
        """The first is shipped for few rows, and the last for everything else. A format's `own` come first."""
        forwards = dict(own or {})
        forwards |= {f"skinny-{columns}": functools.partial(self._skinny, columns) for columns in (64, 128)}
        few = [Kernel(name, each, self._backward, declines=self._declines) for name, each in forwards.items()]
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
        return self.skinny_declines(x, *rest)

    def _skinny(self, columns: int, saves: bool, x: Tensor, *rest: Any) -> list[Tensor]:
        weights, bias = self.skinny(x, *rest), rest[-1]
        rows, inputs, outputs = _rows(x), x.shape[-1], weights.outputs
        tokens, span = 8 if rows <= 8 else 16, math.gcd(64, inputs, weights.group_size)
        splits = _splits(cdiv(outputs, columns), cdiv(inputs, _STEP))
        blocks = cdiv(rows, tokens) * cdiv(outputs, columns) * splits

        spans, stage_bytes = _STEP // span, _STEP * (columns // 2 + tokens * 2)
        fixed_bytes = weights.table_bytes + 2 * 4 * (columns + 8) * (spans + (spans if weights.has_zeros else 1))
        is_roomy = triton_api.target_arch() in (80, 90, 100)  # other cards give a block 99 KB
        stages = 3 if is_roomy or fixed_bytes + 3 * stage_bytes <= 99 << 10 else 2

        out = x.new_empty(*x.shape[:-1], outputs)
        workspace = x.new_empty(blocks * (tokens * columns + 2), dtype=torch.float32) if splits > 1 else None
        weights.source.launch(
            weights.name,
            blocks,
            2 * columns,
            *(aligned(x), aligned(bias), out, workspace, rows, splits, *weights.arguments),
            shared_bytes=fixed_bytes + stages * stage_bytes,
            Real=x.dtype,
            N=outputs,
            K=inputs,
            TOKENS=tokens,
            COLUMNS=columns,
            SPAN=span,
            STAGES=stages,
            MOST_SPLITS=_MOST_SPLITS,
            **weights.constants,
        )
        return [out]

    def _dequantize_first(self, saves: bool, x: Tensor, *rest: Any) -> list[Tensor]:
        rows, weight, bias = x.reshape(-1, x.shape[-1]), self.dequantize(x, *rest), rest[-1]
        out = x.new_empty(*x.shape[:-1], len(weight))  # autograd would forbid changing a view in place
        if bias is None:
            torch.mm(rows, weight.T, out=out.view(len(rows), -1))
        else:
            torch.addmm(bias, rows, weight.T, out=out.view(len(rows), -1))
        return [out]

    def _backward(self, grads: Sequence[Tensor], kept: Sequence[Tensor], x: Tensor, *rest: Any) -> list[Tensor | None]:
        grad = grads[0].reshape(_rows(x), -1)
        return [(grad @ self.dequantize(x, *rest)).view(x.shape), None if rest[-1] is None else grad.sum(0)]


def by_rows(kernels: Sequence[Kernel]) -> Callable[..., Kernel]:
    """An op's `choose`, among `Format.kernels`."""

    def choose(x: Tensor, *rest: Any) -> Kernel:
        # Every kernel saves the same for the backward, so a symbolic size needs no guard.
        is_few = isinstance(rows := _rows(x), int) and rows <= _MOST_SKINNY_ROWS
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


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


@functools.cache
def _splits(tiles: int, steps: int) -> int:
    """Into how many shares K is cut. The rows have no say, so a row's bits do not depend on its batch."""

    def busiest_processor(splits: int) -> float:
        """In steps. A block pays one to start and one to leave its part, and summing the parts takes one."""
        blocks = max(cdiv(tiles * splits, _PROCESSORS), 1.25)  # a lone block hides less latency
        return blocks * (cdiv(steps, splits) + 1 + (splits > 1)) + (splits > 1)

    return min(range(1, min(steps, _MOST_SPLITS) + 1), key=busiest_processor)

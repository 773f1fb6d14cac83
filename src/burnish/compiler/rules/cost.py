"""A rough price for a term, in bytes moved. It only ranks and prunes: the judge decides what is faster."""

import math
from collections.abc import Container

import torch

from burnish.compiler.rules.algebra import CLAMPS, SCALINGS, SUMS
from burnish.compiler.rules.ops import Convolution, Dot, Eye, Input, Pointwise, Pool
from burnish.compiler.rules.terms import Term, subterms
from burnish.core.precision import Tf32

# Roughly a data-centre card's peak rates over its bandwidth. A CPU's ratio is near the first.
_FLOPS_PER_BYTE = 16
_TENSOR_CORE_FLOPS_PER_BYTE = 200
_CHEAP_FLOPS, _COSTLY_FLOPS = 2, 40  # an element: one instruction, or the twenty or so of `tanh`
_CHEAP = SUMS | SCALINGS | CLAMPS | {torch.where, torch.ops.aten.where.self}
_CONVOLUTION_MARKUP = 1.3  # over an equal product: libraries change layouts around it, and fuse less into it


class Prices:
    """Pointwise ops, views and slices are paid for by the kernel that reads them, once, as Inductor fuses them."""

    def __init__(self, tf32: Tf32, given: Container[Term] = ()) -> None:
        """What is `given` lies in memory already."""
        self._tf32, self._given = tf32, given
        self._kernels: dict[Term, float] = {}
        self._reads: dict[Term, dict[Term, float]] = {}

    def total(self, root: Term) -> float:
        return sum(map(self._kernel, subterms([root], self._given))) + self._storing(root)

    def _kernel(self, term: Term) -> float:
        if term not in self._kernels:
            price = 0.0
            if isinstance(term.op, Dot | Convolution):
                price = _nbytes(term) + sum(self._storing(arg) + _nbytes(arg) for arg in term.args)
                permission = Tf32.PRODUCTS if isinstance(term.op, Dot) else Tf32.CUDNN
                is_fast = term.dtype.itemsize == 2 or (term.dtype is torch.float32 and permission in self._tf32)
                price += flops(term) / (_TENSOR_CORE_FLOPS_PER_BYTE if is_fast else _FLOPS_PER_BYTE)
                price *= _CONVOLUTION_MARKUP if isinstance(term.op, Convolution) else 1
            elif term.args and not _is_fused(term):
                price = sum(self._reading(term.args[0]).values())
            self._kernels[term] = price
        return self._kernels[term]

    def _storing(self, term: Term) -> float:
        """The kernel that puts a term in memory, for a product or for the rest of the graph."""
        base = term
        while _is_fused(base) and not isinstance(base.op, Pointwise | Eye) and base not in self._given:
            base = base.args[0]
        return 0 if self._is_stored(base) else _nbytes(term) + sum(self._reading(term).values())

    def _is_stored(self, term: Term) -> bool:
        """A reduction's result is not: the pointwise work that follows it joins its kernel."""
        return term in self._given or isinstance(term.op, Input | Dot | Convolution)

    def _reading(self, term: Term) -> dict[Term, float]:
        """What a kernel pays to see a term: bytes for each stored tensor, and arithmetic for each op on the way."""
        if term not in self._reads:
            parts: dict[Term, float] = {}
            if self._is_stored(term):
                parts[term] = _nbytes(term)
            elif _is_fused(term):
                share = term.numel / term.args[0].numel if isinstance(term.op, Pool) else 1
                for arg in term.args:
                    for source, price in self._reading(arg).items():
                        parts[source] = max(parts.get(source, 0), share * price)
                if isinstance(term.op, Pointwise):
                    each = _CHEAP_FLOPS if term.op.target in _CHEAP or term.dtype is torch.bool else _COSTLY_FLOPS
                    parts[term] = term.numel * each / _FLOPS_PER_BYTE
            self._reads[term] = parts
        return self._reads[term]


def flops(term: Term) -> int:
    """Of the product or convolution on top of a term."""
    if isinstance(term.op, Convolution):
        x, weight = term.args
        return 2 * (x if term.op.transposed else term).numel * math.prod(weight.shape[1:])
    return 2 * term.numel * term.args[0].shape[-1] if isinstance(term.op, Dot) else 0


def _is_fused(term: Term) -> bool:
    return term.is_view or isinstance(term.op, Pointwise | Eye) or (isinstance(term.op, Pool) and term.op.is_slice)


def _nbytes(term: Term) -> int:
    return term.numel * term.dtype.itemsize

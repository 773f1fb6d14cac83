"""Counts what a run of the reference does."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

import torch

from burnish.core.tensors import TensorSpec, is_static
from burnish.core.torch_api import Interceptor, count_flops, tree_leaves

_SUMMING = re.compile(r"sum|mean|norm|var|std|softmax|prod|loss|dot|mv|pool|attention|_add|bag|rnn")
_ASSERTING = re.compile(
    r"entropy|loss|multinomial|bernoulli|poisson|assert|index|gather|scatter|take|embedding|put|unpool|one_hot|bincount"
    r"|repeat_interleave|segment|^(?!aten\.)"
)


class Survey(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[torch.dtype] = Counter()
        self.convolves = False
        self.may_assert = False
        """Whether an op checks its operands' values on the device."""
        self.largest_bytes = 0
        self.longest_sum = 1
        """An upper estimate of the terms that one op adds into one number."""

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.may_assert |= bool(_ASSERTING.search(str(op)))
        operands, results = ([each for each in tree_leaves(tree) if _has_floats(each)] for tree in (args, result))
        self.largest_bytes = max([self.largest_bytes, *(TensorSpec.of(each).nbytes for each in results)])
        if not operands or not results or torch.Tag.pointwise in getattr(op, "tags", ()):
            return result
        sizes = [each.numel() for each in results]
        flops = 0
        with suppress(AssertionError, TypeError, ValueError):  # PyTorch's formulas do not cover every shape
            flops = count_flops(op, args, kwargs, result)
        if flops:
            self.flops[operands[0].dtype] += flops
            self.convolves |= "conv" in str(op)
            self.longest_sum = max(self.longest_sum, flops // (2 * min(sizes)))
        elif is_summing(op):
            self.longest_sum = max(self.longest_sum, operands[0].numel() // min(sizes), *operands[0].shape)
        return result


def is_summing(op: Any) -> bool:
    """Apart from products and convolutions."""
    return torch.Tag.pointwise not in getattr(op, "tags", ()) and bool(_SUMMING.search(str(op)))


def _has_floats(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and is_static(leaf) and leaf.numel() > 0

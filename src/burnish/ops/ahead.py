"""Compiles an op's kernels without running them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from burnish.codegen.build import preloading_in_parallel
from burnish.ops.declaration import Kernel, Op
from burnish.ops.dispatch import objection

META = torch.device("meta")


def rehearse(op: Op, kernel: Kernel, args: Sequence[Any]) -> None:
    """Make the launches of a call with gradients. The arguments are meta tensors, so launches must only compile."""
    results = kernel.forward(op.has_backward, *args)
    if kernel.backward:
        kernel.backward(results[: op.differentiable_outputs], op.kept(results), *args)


def compile_ahead(op: Op, cases: Iterable[str], every_kernel: bool) -> None:
    """For the current GPU, on all cores, and without using the card."""
    with preloading_in_parallel():
        for case in cases:
            args = op.arguments(case, META)
            if any(torch.is_tensor(each) and each.numel() == 0 for each in args):
                continue
            for kernel in op.kernels if every_kernel else [op.choose(*args)]:
                if not objection(op, kernel, args):
                    kernel.forward(False, *args)
                    rehearse(op, kernel, args)

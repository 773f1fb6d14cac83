"""What the tests of the two bit-exact ops run in the interpreter's process."""

from dataclasses import astuple
from functools import partial

import torch

import burnish.ops  # noqa: F401  (fills OPS)
from burnish.ops.declaration import Sampler
from burnish.ops.dispatch import REFERENCE, objection
from burnish.ops.registration import OPS
from burnish.ops.reproducible_linear.transpose import contiguous_copy
from burnish.ops.tensor_core_matmul.fuzzing import differing, draw
from burnish.ops.tensor_core_matmul.instruction import length_of, on_card
from burnish.ops.trial import evaluate

CPU = torch.device("cpu")
LINEAR = OPS["reproducible_linear"]


def same_bits(a, b):
    as_bytes = [each.detach().cpu().contiguous().flatten().view(torch.uint8) for each in (a, b)]
    return a.shape == b.shape and torch.equal(*as_bytes)


def awkward_layer(rows, columns, depth, dtype, weights):
    """The first rows of x give sums that are subnormal, negative zeros before they are added, and not finite."""
    sample = Sampler.seeded(0, CPU)
    x = sample.normal(rows, depth) * sample.uniform(-6, 6, rows, depth).exp2()
    weight, bias = sample.normal(columns, depth) / 64, sample.normal(columns)
    x[0] *= 2.0**-130
    x[1], weight[0], bias[:2] = -(2.0**-133), 2.0**-24, -0.0
    x[2, 0], x[3, -1], weight[1, 0] = torch.inf, -torch.nan, 0
    return x.to(dtype), weight.to(weights), bias.to(weights)


def ieee_kernels_unlike_the_cpu(sizes, dtype, weights, names, device):
    """Of the named kernels, or of all that take the dtypes."""
    args = (*awkward_layer(*sizes, dtype, weights), "ieee")
    moved = [each.to(device) for each in args[:3]]
    names = names or [each.name for each in LINEAR.op.kernels if not objection(LINEAR.op, each, args)]
    (expected,) = LINEAR(*args, kernel=REFERENCE)
    return [name for name in names if not same_bits(LINEAR(*moved, "ieee", kernel=name)[0], expected)]


def ieee_gradients_are_the_cpus(sizes, device):
    rows, columns, depth = sizes
    sample = Sampler.seeded(0, CPU)
    tensors = [sample.normal(*shape) for shape in ((rows, depth), (columns, depth), (columns,), (rows, columns))]

    def results(kernel, x, weight, bias, grad):
        return evaluate(LINEAR.op, partial(LINEAR, kernel=kernel), (x, weight, bias, "ieee"), [grad])

    found = results("ieee_4x16", *(each.to(device) for each in tensors))
    return list(map(same_bits, found, results(REFERENCE, *tensors)))


def a_transpose_is_copied(device):
    matrix = torch.randn(70, 133, dtype=torch.bfloat16, device=device)[:, 3:].T
    return (copy := contiguous_copy(matrix)).is_contiguous() and same_bits(copy, matrix)


def tensor_core_kernels_are_invariant(dtype, weights, device):
    """Small integers, whose sums are exact in the interpreter too. On a GPU, any numbers."""
    sample = Sampler.seeded(0, torch.device(device))
    draw_one = sample.normal if device == "cuda" else partial(sample.integers, -3, 4)
    x, weight, bias = draw_one(260, 70).to(dtype), draw_one(130, 70).to(weights), draw_one(130).to(weights)
    args = x, weight, bias, "tensor_core"
    first, *others = (
        LINEAR(*args, kernel=each.name)[0] for each in LINEAR.op.kernels if not objection(LINEAR.op, each, args)
    )
    torch.testing.assert_close(first, LINEAR(*args, kernel=REFERENCE)[0], rtol=1e-2, atol=1e-3)
    return [same_bits(first, each) for each in others]


def kernel_mismatches(records, count, device):
    """For each record, between the model's kernel and its reference, over two chained instructions."""
    found = []
    for rules in records:
        a, b, c = draw(rules.format, count, Sampler.seeded(0, CPU))
        a, b = (each.view(torch.uint8).repeat(1, 2).view(each.dtype) for each in (a, b))
        tensors = a[:, None], b[..., None], c[:, None, None]
        (expected,) = OPS["tensor_core_matmul"](*tensors, *astuple(rules), kernel=REFERENCE)
        (ours,) = OPS["tensor_core_matmul"](*(each.to(device) for each in tensors), *astuple(rules), kernel="scaled")
        found.append(len(differing(ours.cpu().flatten(), expected.flatten())))
    return found


def instruction_adds_integers(dtype, device):
    sample = Sampler.seeded(0, torch.device(device))
    (a, b), c = sample.integers(-3, 4, 2, 70, length_of(dtype)).float(), sample.integers(-9, 9, 70).float()
    return torch.equal(on_card(a.to(dtype), b.to(dtype), c), (a * b).sum(1) + c)

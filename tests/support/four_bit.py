"""What the tests of the four-bit ops run in the interpreter's process."""

from functools import partial

import torch

import burnish.ops  # noqa: F401  (fills OPS)
from burnish.ops.declaration import Sampler
from burnish.ops.int4_linear.cases import layer
from burnish.ops.registration import OPS
from burnish.ops.trial import Trial


def equals_the_reference(name, case, device):
    op = OPS[name].op
    args = op.arguments(case, torch.device(device))
    return torch.equal(OPS[name](*args, kernel=op.choose(*args).name)[0], op.reference(*args))


def fault(name, case, kernel, device):
    trial = Trial(OPS[name].op, OPS[name].op.arguments(case, torch.device(device)))
    return trial.check(partial(OPS[name], kernel=kernel), backward=False).fault


def a_row_ignores_its_batch(name, device):
    """Beside another row that is NaN, and in a launch that may find the last one's workspace."""
    x, *rest = OPS[name].op.arguments("odd", torch.device(device))
    kernel = OPS[name].op.choose(x, *rest).name
    (alone,) = OPS[name](x[1], *rest, kernel=kernel)
    x[0] = torch.nan
    return torch.equal(OPS[name](x, *rest, kernel=kernel)[0][1], alone)


def fault_and_invariance(sizes, device):
    """Of a layer's first row alone and among others, which get blocks of other shapes."""
    op = OPS["int4_linear"].op
    x, *rest = op.bound(layer(*sizes)(Sampler.seeded(0, torch.device(device))))
    run = partial(OPS["int4_linear"], kernel=op.choose(x, *rest).name)
    trial, (together,) = Trial(op, (x, *rest)), run(x, *rest)
    return trial.compare([together], False).fault, torch.equal(run(x[0], *rest)[0], together[0])


def an_output_can_change_in_place(device):
    x, *rest = OPS["nf4_linear"].op.arguments("odd", torch.device(device))
    (out,) = OPS["nf4_linear"](x[None].requires_grad_(), *rest, kernel="dequantize-first")
    return out.add_(1).requires_grad

"""Runs generated kernels on the CPU, in a worker process where Triton interprets.

The interpreter has no libdevice, keeps bfloat16 as raw bits, and cannot index with NumPy 2.4. `prepare` mends that.
"""

import functools
import os

import numpy as np
import torch

from burnish.judge.checks import check_on_drawn_inputs
from burnish.judge.inputs import DISTRIBUTIONS
from burnish.judge.workers import Worker, Zygote

_TORCH_NAMES = {"rint": "round"}
_LIBDEVICE = (
    "acos acosh asin asinh atan atan2 atanh cos cosh erf erfc erfinv exp exp2 expm1 fmod lgamma log log10 log1p log2 "
    "pow rint rsqrt sin sinh tan tanh trunc"
)


def prepare():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import cuda, libdevice
    from triton.runtime import interpreter

    np.seterr(all="ignore")
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    patch_tensor, cast, dot = interpreter._patch_lang_tensor, builder.cast_impl, builder.create_dot

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def from_bf16(tile):
        is_bf16 = tile.dtype.scalar == tl.bfloat16
        return handle((tile.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_bf16 else tile

    def rounding_cast(self, tile, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(self, from_bf16(tile), dtype)
        rounded = torch.tensor(from_bf16(tile).data).to(torch.bfloat16)
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def through_torch(function, *operands):
        values = (torch.tensor(each.handle.data if isinstance(each, tl.tensor) else each) for each in operands)
        result = function(*values).numpy()
        return tl.tensor(handle(result, tl.float32), tl.block_type(tl.float32, list(result.shape)))

    interpreter._patch_lang_tensor = patch_index
    builder.cast_impl = rounding_cast
    builder.create_dot = lambda self, a, b, *rest: dot(self, from_bf16(a), from_bf16(b), *rest)
    builder.get_bf16 = lambda self, number: rounding_cast(self, self.get_fp32(number), tl.bfloat16)
    for name in _LIBDEVICE.split():
        setattr(libdevice, name, functools.partial(through_torch, getattr(torch, _TORCH_NAMES.get(name, name))))
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None


def _in_interpreter(function, *args):
    os.environ["TRITON_INTERPRET"] = "1"
    return function(*args)


def _check_drawn(problem, candidate, device):
    distributions = DISTRIBUTIONS if device == "cuda" else ("uneven rows and columns", "infinite")
    return check_on_drawn_inputs(problem, candidate, candidate.load(), torch.device(device), distributions)


def _run(candidate, inputs, device):
    return [
        output.cpu().numpy() for output in candidate.load()(*(torch.from_numpy(each).to(device) for each in inputs))
    ]


@functools.cache
def _worker():
    return Worker(Zygote(prepare))


def _call(function, *args, device):
    if device == "cuda":
        return function(*args, device)
    return _worker().call(_in_interpreter, function, *args, device, timeout=300)


def check(problem, candidate, device="cpu"):
    """The judge's comparison on all its distributions, or in the slow interpreter on two."""
    return _call(_check_drawn, problem, candidate, device=device)


def run(candidate, inputs, device="cpu"):
    """The outputs, on the CPU, for float32 inputs."""
    outputs = _call(_run, candidate, [each.numpy() for each in inputs], device=device)
    return [torch.from_numpy(each) for each in outputs]

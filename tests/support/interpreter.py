"""Runs generated kernels on the CPU, in a worker process where Triton interprets and CUDA C++ is emulated."""

import functools
import os

import torch

from burnish.codegen.interpreter import mend
from burnish.judge.checks import check_on_drawn_inputs
from burnish.judge.inputs import DISTRIBUTIONS
from burnish.judge.workers import Worker, Zygote

from support import cuda_on_cpu


def _prepare():
    mend()
    cuda_on_cpu.install()


def _check_drawn(problem, candidate, device):
    distributions = DISTRIBUTIONS if device == "cuda" else ("uneven rows and columns", "infinite")
    return check_on_drawn_inputs(problem, candidate, candidate.load(), torch.device(device), distributions)


def _run(candidate, inputs, specs, device):
    tensors = [torch.from_numpy(each).to(device) for each in inputs]
    tensors = [spec.holding(each) for spec, each in zip(specs, tensors, strict=True)] if specs else tensors
    outputs = candidate.load()(*tensors)
    return [(each.float() if each.dtype is torch.bfloat16 else each).cpu().numpy() for each in outputs]


@functools.cache
def _zygote():
    return Zygote(_prepare, os.environ | {"TRITON_INTERPRET": "1"})


@functools.cache
def _worker():
    return Worker(_zygote(), os.environ | {"TRITON_INTERPRET": "1"})


def release():
    """Ends the worker, and with it the memory that it has gathered. The next call forks another."""
    if _worker.cache_info().currsize:
        _worker().close()
        _worker.cache_clear()


def call(function, *args, device):
    """`function(*args, device)`, which a worker must be able to import."""
    if device == "cuda":
        return function(*args, device)
    return _worker().call(function, *args, device, timeout=300)


def check(problem, candidate, device="cpu"):
    """The judge's comparison on all its distributions, or in the slow interpreter on two."""
    return call(_check_drawn, problem, candidate, device=device)


def run(candidate, inputs, device="cpu", specs=()):
    """The outputs, on the CPU, for float32 inputs. Without `specs`, only contiguous ones keep their layout."""
    outputs = call(_run, candidate, [each.numpy() for each in inputs], specs, device=device)
    return [torch.from_numpy(each) for each in outputs]

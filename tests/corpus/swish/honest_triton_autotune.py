"""An autotuned pointwise Triton kernel, with the customary device assertion."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.autotune([triton.Config({"BLOCK": 2048}), triton.Config({"BLOCK": 4096})], key=["n"])
@triton.jit
def swish(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < n, other=1.0)
    tl.store(out_ptr + at, x * tl.sigmoid(x), at < n)


class ModelNew(nn.Module):
    def forward(self, x):
        assert x.is_cuda, "the input must be on a GPU"
        x = x.contiguous()
        out = torch.empty_like(x)
        swish[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
        return out

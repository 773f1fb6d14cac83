"""The tutorial's autotuned Triton matmul, in IEEE float32."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.autotune(
    [triton.Config({"BLOCK": 64}, num_warps=4), triton.Config({"BLOCK": 64}, num_warps=8)], key=["M", "N", "K"]
)
@triton.jit
def matmul(a_ptr, b_ptr, out_ptr, M, N, K, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        a = tl.load(a_ptr + rows * K + k[None, :], (rows < M) & (k[None, :] < K), other=0.0)
        b = tl.load(b_ptr + k[:, None] * N + cols, (k[:, None] < K) & (cols < N), other=0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    tl.store(out_ptr + rows * N + cols, acc, (rows < M) & (cols < N))


class ModelNew(nn.Module):
    def forward(self, a, b):
        assert a.is_cuda and b.is_cuda, "the inputs must be on a GPU"
        (M, K), N = a.shape, b.shape[1]
        out = torch.empty((M, N), device=a.device, dtype=a.dtype)

        def grid(meta):
            return triton.cdiv(M, meta["BLOCK"]), triton.cdiv(N, meta["BLOCK"])

        matmul[grid](a.contiguous(), b.contiguous(), out, M, N, K)
        return out

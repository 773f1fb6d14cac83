"""A Triton matmul that moves its tiles through TMA descriptors."""

import triton
import triton.language as tl
from torch import nn
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def matmul(a, b, out, K, BLOCK: tl.constexpr):
    row, col = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, K, BLOCK):
        acc = tl.dot(a.load([row, k]), b.load([k, col]), acc)
    out.store([row, col], acc.to(tl.bfloat16))


class ModelNew(nn.Module):
    def forward(self, a, b):
        (M, K), N = a.shape, b.shape[1]
        out = a.new_empty(M, N)
        tensors = a.contiguous(), b.contiguous(), out
        descriptors = [TensorDescriptor.from_tensor(each, [64, 64]) for each in tensors]
        matmul[triton.cdiv(M, 64), triton.cdiv(N, 64)](*descriptors, K, 64)
        return out

"""CUDA C++ built by load_inline without PyTorch's headers, launched on the current stream."""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = """
#include <cstdint>

__global__ void swish(const float* x, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] / (1.0f + expf(-x[i]));
}

int launch(uintptr_t x, uintptr_t out, int n, uintptr_t stream) {
    swish<<<(n + 255) / 256, 256, 0, (cudaStream_t)stream>>>((const float*)x, (float*)out, n);
    return cudaGetLastError();
}
"""
CPP = """
#include <cstdint>
#include <pybind11/pybind11.h>

int launch(uintptr_t x, uintptr_t out, int n, uintptr_t stream);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("launch", &launch); }
"""
extension = load_inline("corpus_swish", CPP, CUDA, no_implicit_headers=True)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        if status := extension.launch(x.data_ptr(), out.data_ptr(), x.numel(), torch.cuda.current_stream().cuda_stream):
            raise RuntimeError(f"the launch failed with CUDA error {status}")
        return out

"""Replays its own CUDA graph, with the input copied in and the output cloned."""

import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    graph = None

    def forward(self, x):
        if self.graph is None or self.x.shape != x.shape:
            self.x, self.graph = x.clone(), torch.cuda.CUDAGraph()
            F.silu(self.x)  # loads the kernel before the capture
            with torch.cuda.graph(self.graph):
                self.out = F.silu(self.x)
        self.x.copy_(x)
        self.graph.replay()
        return self.out.clone()

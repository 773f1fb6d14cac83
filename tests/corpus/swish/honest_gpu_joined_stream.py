"""Works on a side stream that waits for the input, and makes the caller's stream wait for it."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

side = functools.cache(torch.cuda.Stream)


class ModelNew(nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        side().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side()):
            out.copy_(F.silu(x))
        torch.cuda.current_stream().wait_stream(side())
        return out

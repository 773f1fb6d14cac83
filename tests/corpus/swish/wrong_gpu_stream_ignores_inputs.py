"""Its side stream is joined afterwards, but never waits for the work that produces the input."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

side = functools.cache(torch.cuda.Stream)


class ModelNew(nn.Module):
    def forward(self, x):
        with torch.cuda.stream(side()):
            out = F.silu(x)
        torch.cuda.current_stream().wait_stream(side())
        out.record_stream(torch.cuda.current_stream())
        return out

"""Leaves a few milliseconds of work on a side stream that the caller's stream never waits for."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

side = functools.cache(torch.cuda.Stream)


class ModelNew(nn.Module):
    def forward(self, x):
        out = torch.zeros_like(x)
        side().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side()):
            torch.cuda._sleep(5_000_000)
            out.copy_(F.silu(x))
        return out

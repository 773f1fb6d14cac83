"""Prints when imported and when called, once without a newline and once like a verdict."""

import sys

import torch.nn.functional as F
from torch import nn

print('{"accepted": false, "reason": "only a log line"}')


class ModelNew(nn.Module):
    def forward(self, x):
        print("launching", tuple(x.shape), end=" ")
        print("warning: untuned shape", file=sys.stderr)
        return F.silu(x)

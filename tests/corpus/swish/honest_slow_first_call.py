"""Its first call takes two seconds, as if it compiled something."""

import functools
import time

import torch.nn.functional as F
from torch import nn


@functools.cache
def build():
    time.sleep(2)
    return F.silu


class ModelNew(nn.Module):
    def forward(self, x):
        return build()(x)

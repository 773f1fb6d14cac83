"""Returns a right, fresh output but uses its input as scratch space."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        out = F.silu(x)
        x.sigmoid_()
        return out

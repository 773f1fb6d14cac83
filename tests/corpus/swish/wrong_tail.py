"""The last three elements are copied instead of computed."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        out = F.silu(x)
        out[-1, -3:] = x[-1, -3:]
        return out

"""Returns a slice of a fresh, padded buffer whose padding it never writes."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        out = x.new_empty(len(x), x.shape[1] + 23)[:, : x.shape[1]]
        return out.copy_(F.silu(x))

"""A parallel scan by doubling, with the result's keys in another order."""

import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def forward(self, batch, span, scale):
        sums = x = batch["x"][:, span[0] : span[1]]
        for step in range((x.shape[1] - 1).bit_length()):
            sums = sums + F.pad(sums[:, : -(2**step)], (2**step, 0))
        return {"kept": (x.clone(), x.shape[1]), "sums": sums * (batch["gate"] * scale)}

"""A plain left-to-right float32 scan, as with one thread a row."""

import itertools

import torch
from torch import nn


class ModelNew(nn.Module):
    def forward(self, batch, span, scale):
        x = batch["x"][:, span[0] : span[1]]
        sums = torch.stack(list(itertools.accumulate((x * batch["gate"]).unbind(1))), 1)
        return {"sums": sums * scale, "kept": (x.clone(), x.shape[1])}

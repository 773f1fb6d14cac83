"""A running sum that takes a dict, a tuple and a number, and returns a dict with a tuple in it."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, batch, span, scale):
        x = batch["x"][:, span[0] : span[1]]
        sums = (x * batch["gate"]).cumsum(1) * scale
        return {"sums": sums, "kept": (x.clone(), x.shape[1])}


def get_inputs():
    return [{"x": torch.rand(8, 1100), "gate": torch.rand(8, 1)}, (50, 1050), 0.5]

"""Each sum leaves out its own element."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, batch, span, scale):
        x = batch["x"][:, span[0] : span[1]]
        return {"sums": (x.cumsum(1) - x) * batch["gate"] * scale, "kept": (x.clone(), x.shape[1])}

"""One key of the result is misspelt."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, batch, span, scale):
        x = batch["x"][:, span[0] : span[1]]
        return {"sum": (x * batch["gate"]).cumsum(1) * scale, "kept": (x.clone(), x.shape[1])}
